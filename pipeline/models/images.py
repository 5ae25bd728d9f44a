"""A model's own image preprocessing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pipeline.modalities.pixels import with_channels
from pipeline.models.configs import loading, read_config

ImageProcessor = Callable[[Image.Image], np.ndarray]
"""Turns one image into one ``[channels, height, width]`` array."""


def processor_in_folder(folder: Path, trusts_code: bool = False) -> ImageProcessor | None:
    config = read_config(folder / "config.json")
    if "pretrained_cfg" in config:
        return timm_processor(config["pretrained_cfg"])
    if not any(folder.glob("*processor_config.json")):
        return None
    from transformers import AutoImageProcessor

    with loading(f"the processor in {folder}"):
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=trusts_code)
    return transformers_processor(processor, config.get("num_channels", 3))


def transformers_processor(processor: Any, channels: int) -> ImageProcessor:
    return lambda image: np.asarray(processor(with_channels(image, channels))["pixel_values"][0])


def timm_processor(pretrained_cfg: dict[str, Any]) -> ImageProcessor:
    from timm.data import create_transform, resolve_data_config

    config = resolve_data_config(pretrained_cfg=pretrained_cfg)
    transform = create_transform(**config)
    return lambda image: transform(with_channels(image, config["input_size"][0])).numpy()


def torchvision_processor(preset: Any, side: int) -> ImageProcessor:
    """Without the preset of its weights, a model gets torchvision's usual one for ImageNet."""
    from torchvision.models import ResNet18_Weights

    usual = ResNet18_Weights.IMAGENET1K_V1.transforms
    transform = preset or usual(crop_size=side, resize_size=side * 8 // 7)
    return lambda image: transform(with_channels(image, 3)).numpy()
