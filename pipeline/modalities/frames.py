"""Whole images, as detectors take them: resized and perhaps padded, but never cropped."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from pipeline.core.signature import TensorSpec
from pipeline.modalities.base import ModelParts
from pipeline.modalities.image import Images
from pipeline.modalities.pixels import with_channels

PIXEL_MASK = "pixel_mask"

_WIDE, _TALL = (256, 128), (128, 256)
# Small, and of unlike sides: the exporter takes equal ones for one axis.
_TRACED = (320, 416)
_GREY = 114
_MARK = np.array([[0.15, 0.25], [0.5, 0.5]])


class Frames(Images):
    thumbnail_side = 256

    def example(self, model: ModelParts, random: Any) -> dict[str, Any]:
        import torch

        pixels = super().example(model, random)["pixel_values"]
        if _keeps_proportions(model):
            pixels = torch.randn(*pixels.shape[:2], *_TRACED, generator=random)
        process = model.image_processor
        if process and model.takes(PIXEL_MASK) and (extent(process, _WIDE) != (0, 0, 1, 1)).any():
            mask = torch.ones_like(pixels[:, 0], dtype=torch.int64)
            return {"pixel_values": pixels, PIXEL_MASK: mask}
        return {"pixel_values": pixels}

    def input_specs(
        self, specs: tuple[TensorSpec, ...], model: ModelParts
    ) -> tuple[TensorSpec, ...]:
        if not _keeps_proportions(model):
            return specs
        free = (x.model_copy(update={"shape": (*x.shape[:-2], "height", "width")}) for x in specs)
        return tuple(free)


def _keeps_proportions(model: ModelParts) -> bool:
    process = model.image_processor
    return not process or len({process(Image.new("RGB", x)).shape for x in (_WIDE, _TALL)}) > 1


def extent(process: Callable[[Image.Image], np.ndarray], size: tuple[int, int]) -> np.ndarray:
    """Return where an image lands in the input, as shares of that."""
    return _difference(process, Image.new("RGB", size, "white"))


def holds_whole_image(
    process: Callable[[Image.Image], np.ndarray], size: tuple[int, int], frame: np.ndarray
) -> bool:
    """Tell whether the frame holds the whole image, by where a mark off its centre lands."""
    marked, box = Image.new("RGB", size), (_MARK * size).round().astype(int)
    marked.paste("white", tuple(box.ravel().tolist()))
    corner, far = frame.reshape(2, 2)
    expected = (corner + box / size * (far - corner)).ravel()
    # Resampling blurs the mark's edges by a pixel of the coarser of the two.
    blur = 2 / min(*size, *process(marked).shape[1:])
    return bool(np.abs(_difference(process, marked) - expected).max() <= 0.01 + blur)


def _difference(process: Callable[[Image.Image], np.ndarray], image: Image.Image) -> np.ndarray:
    """Return the box in which the image's input differs from a black one's."""
    differs = (process(Image.new("RGB", image.size)) != process(image)).any(axis=0)
    box = Image.fromarray(differs).getbbox()
    return np.divide(box, np.tile(differs.shape[::-1], 2)) if box else np.array([0, 0, 1, 1])


def letterbox(
    image: Image.Image, channels: int, height: int, width: int, fills: bool = False
) -> np.ndarray:
    """Put an image in the middle of a grey frame, or stretch it to fill that, from 0 to 1."""
    image = with_channels(image, channels)
    scale = min(width / image.width, height / image.height)
    across, down = (width, height) if fills else (max(round(x * scale), 1) for x in image.size)
    # Like OpenCV, and unlike ``resize``, this does not smooth an image that it shrinks.
    fitted = image.transform(
        (across, down), Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR
    )
    frame = Image.new(image.mode, (width, height), (_GREY,) * len(image.mode))
    frame.paste(fitted, ((width - across) // 2, (height - down) // 2))
    return np.moveaxis(np.atleast_3d(np.asarray(frame)), -1, 0).astype(np.float32) / 255
