"""``python -m benchmarks.shapes FOLDER`` trains a U-Net to segment shapes.

The folder gets generated images with their masks, the trained model, and a recipe for it. A class
is a kind of shape, and its colour and size are random, so a network has to read outlines.
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

from pipeline.core.cache import write_json

NAMES = ("background", "disc", "square", "triangle")
_SIDE, _STEPS, _BATCH = 128, 600, 8
_SPLITS = {"train": 128, "val": 500}


def picture(random: np.random.Generator, size: tuple[int, int]) -> tuple[Image.Image, Image.Image]:
    """Return an image of a few shapes on a blotchy ground, and its mask."""
    ground = random.integers(0, 110, (4, 4, 3), np.uint8)
    image, mask = Image.fromarray(ground).resize(size), Image.new("L", size)
    for kind in random.integers(1, len(NAMES), random.integers(2, 5)).tolist():
        circle = (*random.uniform(0.1, 0.9, 2) * size, random.uniform(0.1, 0.2) * min(size))
        colour, turn = tuple(random.integers(70, 256, 3).tolist()), random.uniform(0, 360)
        for canvas, fill in ((image, colour), (mask, kind)):
            corners = (0, 64, 4, 3)[kind]
            ImageDraw.Draw(canvas).regular_polygon(circle, corners, turn, fill)
    noisy = np.asarray(image) + random.normal(0, 8, (*size[::-1], 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), mask


def batch(random: np.random.Generator, count: int, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return images, with values from -1 to 1, and their masks."""
    images, masks = zip(*(picture(random, (side, side)) for _ in range(count)), strict=True)
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()
    return pixels / 127.5 - 1, torch.from_numpy(np.stack(masks)).long()


def _block(inputs: int, outputs: int) -> nn.Module:
    layers = [
        (nn.Conv2d(n, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
        for n in (inputs, outputs)
    ]
    return nn.Sequential(*layers[0], *layers[1])


class UNet(nn.Module):
    def __init__(self, classes: int, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_block, (3, *widths), widths))
        pairs = [*zip(widths[1:], widths, strict=False)][::-1]
        self.up = nn.ModuleList(_block(wide + narrow, narrow) for wide, narrow in pairs)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        x, skipped = self.down[0](pixel_values), []
        for block in self.down[1:]:
            skipped.append(x)
            x = block(nn.functional.max_pool2d(x, 2))
        for block in self.up:
            x = nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
            x = block(torch.cat([skipped.pop(), x], 1))
        return self.head(x)


def train(model: Any, steps: int, side: int, rate: float = 3e-3) -> Any:
    random, optimizer = np.random.default_rng(0), torch.optim.AdamW(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for _ in range(steps):
        images, masks = batch(random, _BATCH, side)
        logits = getattr(result := model(images), "logits", result)
        logits = nn.functional.interpolate(logits, masks.shape[1:], mode="bilinear")
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, masks).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def _write_data(folder: Path) -> None:
    for seed, (split, count) in enumerate(_SPLITS.items(), 1):
        random = np.random.default_rng(seed)
        for number in range(count):
            size = tuple(random.integers(200, 260, 2).tolist())
            for kind, content in zip(("images", "masks"), picture(random, size), strict=True):
                (folder / split / kind).mkdir(parents=True, exist_ok=True)
                content.save(folder / split / kind / f"{number:04}.png")


def main(folder: Path) -> None:
    from transformers import SegformerImageProcessor

    torch.manual_seed(0)
    _write_data(folder)
    size, half, saved = {"height": _SIDE, "width": _SIDE}, [0.5] * 3, folder / "unet"
    SegformerImageProcessor(size=size, image_mean=half, image_std=half).save_pretrained(saved)
    model, example = train(UNet(len(NAMES)), _STEPS, _SIDE), torch.zeros(2, 3, _SIDE, _SIDE)
    with warnings.catch_warnings(action="ignore"):
        exported = torch.onnx.export(model, (example,), dynamic_shapes=[{0: "batch"}])
    exported.save(saved / "model.onnx")
    write_json(saved / "config.json", {"id2label": dict(enumerate(NAMES))})
    write_json(folder / "unet.json", {"model": "./unet", "data": {"source": "."}})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
