"""Describing an image processor as steps: guessed from its settings, and checked on pictures."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from pipeline_runtime.preprocessing.images import ImageSteps
from pipeline_runtime.preprocessing.specs import ImageSpec

Process = Callable[[Image.Image], np.ndarray]

# Wide and tall, small and large, with odd and even margins, and one that is far from square.
_SIZES = ((500, 375), (333, 500), (97, 61), (224, 224), (427, 643), (1500, 400), (501, 334))
# In grey levels. On some CPUs torchvision rounds a resized pixel in another way.
_MOST_ERROR, _MEAN_ERROR = 2.5, 0.5


def as_steps(process: Process, guesses: Iterable[dict[str, Any]]) -> Process:
    """Return the first guess that does what the processor does, or else the processor."""
    # Settings that cannot be read as usual ones, or pictures that it refuses, leave it undescribed.
    with suppress(Exception):
        trials = [(picture, process(picture)) for picture in map(_picture, _SIZES)]
        for steps in (ImageSteps(ImageSpec(**guess)) for guess in guesses):
            if all(_gives(steps, *trial) for trial in trials):
                return steps
    return process


def _picture(size: tuple[int, int]) -> Image.Image:
    """Draw detail that shows a shift by one pixel, with room for resampling to overshoot."""
    coarse = np.random.default_rng(0).integers(48, 208, (size[1] // 3, size[0] // 3, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.NEAREST)


def _gives(steps: ImageSteps, picture: Image.Image, expected: np.ndarray) -> bool:
    with suppress(ValueError):  # the shapes differ
        found, std = steps(picture), np.reshape(steps.spec.std, (-1, 1, 1))
        levels = (found - expected) * std * steps.spec.white
        is_close = np.abs(levels).max() <= _MOST_ERROR and np.abs(levels).mean() <= _MEAN_ERROR
        return found.shape == expected.shape and bool(is_close)
    return False


def timm_specs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    channels, *crop = config["input_size"]
    size = [int(side / config["crop_pct"]) for side in crop]
    usual = {
        "channels": channels,
        "resample": Image.Resampling[config["interpolation"].upper()],
        "crop": crop,
        "rounds_crop": True,
        **{name: config[name] for name in ("mean", "std")},
    }
    yield usual | {"resize": "shortest", "size": (size[0], 0)}
    yield usual | {"resize": "stretch", "size": size}


def transformers_specs(processor: Any, channels: int) -> Iterator[dict[str, Any]]:
    """Yield the ways in which the library's own classes read such settings."""
    if not type(processor).__module__.startswith("transformers."):
        return
    own = {name: value for name, value in processor.to_dict().items() if value is not None}
    usual: dict[str, Any] = {
        "channels": channels,
        "is_bgr": own.get("do_flip_channel_order", False),
        "white": 1 / own["rescale_factor"] if own.get("do_rescale") else 1,
        "crop": _sides(own.get("crop_size")) if own.get("do_center_crop") else None,
        "pad": _sides(own.get("pad_size")) if own.get("do_pad") else None,
    }
    if own.get("do_normalize"):
        usual |= {name: np.ravel(own[f"image_{name}"]).tolist() for name in ("mean", "std")}
    if getattr(processor, "backend", None) == "torchvision":
        usual["resizes_as"] = "torchvision"
        if own.get("do_normalize"):
            # It normalizes the 8-bit values in one step, which rounds in another way.
            scaled = {
                k: (np.array(usual[k], np.float32) * usual["white"]).tolist()
                for k in ("mean", "std")
            }
            usual |= {**scaled, "white": 1}
    # torchvision has no Lanczos filter for every device, and transformers may use a bicubic one.
    filters = dict.fromkeys([int(own.get("resample", 2)), Image.Resampling.BICUBIC])
    for resample, resizing in product(filters, _resizings(own) if own.get("do_resize") else [{}]):
        yield usual | {"resample": resample} | resizing


def _resizings(own: dict[str, Any]) -> Iterator[dict[str, Any]]:
    size = dict(own["size"])
    if sides := _sides(size):
        yield {"resize": "stretch", "size": sides}
    if size.get("max_height"):
        yield {"resize": "within", "size": (size["max_height"], size["max_width"])}
    if not (side := size.get("shortest_edge")):
        return
    usual = {"resize": "shortest", "size": (side, size.get("longest_edge") or 0)}
    # YOLOS keeps to whole patches, and a large ConvNeXt takes the whole picture.
    yield from (usual, usual | {"multiple": 16}, {"resize": "stretch", "size": (side, side)})
    larger = {"resize": "shortest", "size": (int(side / own.get("crop_pct", 224 / 256)), 0)}
    yield from (larger, larger | {"crop": (side, side)})


def _sides(size: Any) -> tuple[int, int] | None:
    size = dict(size or {})
    return (size["height"], size["width"]) if size.get("height") else None
