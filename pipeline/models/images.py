"""A model's own image preprocessing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pipeline.models.configs import loading, read_config
from pipeline.models.describing.images import as_steps, timm_specs, transformers_specs
from pipeline_runtime.preprocessing.pixels import with_channels

ImageProcessor = Callable[[Image.Image], np.ndarray]
"""Turns one image into one ``[channels, height, width]`` array."""

TIMM_KEYS = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")
"""What timm's preprocessing reads of a ``pretrained_cfg``."""


def processor_in_folder(
    folder: Path, trusts_code: bool = False, config: dict[str, Any] | None = None
) -> ImageProcessor | None:
    """Return the folder's image processor, if any. Give ``config`` if that lies elsewhere."""
    config = config or read_config(folder / "config.json")
    if "pretrained_cfg" in config:
        return timm_processor(_as_built(config["pretrained_cfg"], config.get("model_args") or {}))
    if not any(folder.glob("*processor_config.json")):
        return None
    from transformers import AutoImageProcessor

    with loading(f"the processor in {folder}"):
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=trusts_code)
    return transformers_processor(processor, config.get("num_channels", 3))


def _as_built(pretrained_cfg: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Correct the input size, for which older releases of timm saved the architecture's usual."""
    channels, *sides = pretrained_cfg.get("input_size") or (3, 224, 224)
    if pretrained_cfg.get("fixed_input_size") and (size := arguments.get("img_size")):
        sides = [size, size] if isinstance(size, int) else size
    return pretrained_cfg | {"input_size": (arguments.get("in_chans") or channels, *sides)}


def transformers_processor(processor: Any, channels: int) -> ImageProcessor:
    def process(image: Image.Image) -> np.ndarray:
        return np.asarray(processor(with_channels(image, channels))["pixel_values"][0])

    return as_steps(process, transformers_specs(processor, channels))


def timm_processor(pretrained_cfg: dict[str, Any]) -> ImageProcessor:
    from timm.data import create_transform, resolve_data_config

    config = resolve_data_config(pretrained_cfg=pretrained_cfg)
    transform = create_transform(**config)

    def process(image: Image.Image) -> np.ndarray:
        return transform(with_channels(image, config["input_size"][0])).numpy()

    return as_steps(process, timm_specs(config))


def torchvision_config(preset: Any, side: int) -> dict[str, Any]:
    """Return a preset as a timm config, which can be saved. The default is ImageNet's."""
    from torchvision.models import ResNet18_Weights

    usual = ResNet18_Weights.IMAGENET1K_V1.transforms
    preset = preset or usual(crop_size=side, resize_size=side * 8 // 7)
    (crop,), (resize,) = preset.crop_size, preset.resize_size
    return {
        "input_size": (3, crop, crop),
        # timm divides by it, and rounds down.
        "crop_pct": crop / (resize + 0.001),
        "interpolation": preset.interpolation.value,
        "mean": preset.mean,
        "std": preset.std,
    }
