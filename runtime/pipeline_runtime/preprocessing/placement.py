"""Which part of an image a model's input covers, after any resizing, cropping and padding.

The processor is given a ramp from black to white along each side. Its result, scaled by those for
a black and a white image, says where in the image each of the input's pixels came from.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from pipeline_runtime.errors import PipelineError

Box = tuple[int, int, int, int]
"""The left, top, right and bottom edges, in an image's pixels."""

_CHANNELS = (1, 2, 3, 4)
# As a share of the ramp, whose own steps are 1/255.
_MOST_ERROR = 0.02
# In pixels. Resizing by nearly 1 repeats a single pixel, which moves the fit by half of one.
_ON_THE_EDGE = 0.8
_WHITES, _WAVES = 100, 3
_UNPLACED = (
    "the preprocessing does more to an image than resize, crop, pad and normalize it by fixed "
    "numbers, so a mask cannot be laid over it. Pass the model's input as an array"
)


def has_channels_last(shape: Sequence[object]) -> bool:
    """Tell whether images of this shape, with or without a batch axis, end in their channels."""
    return len(shape) > 2 and shape[-1] in _CHANNELS and shape[-3] not in _CHANNELS


@lru_cache(maxsize=1024)
def covered_box(process: Callable[[Image.Image], Any], name: str, size: tuple[int, int]) -> Box:
    """Return the box that the input ``name`` covers. With padding, it reaches beyond the image."""

    def plane(grey: Any) -> np.ndarray:
        pixels = np.broadcast_to(np.rint(grey).astype(np.uint8), size[::-1])
        result = np.asarray(process(Image.fromarray(pixels).convert("RGB"))[name], np.float64)
        return result[..., 0] if has_channels_last(result.shape) else result[0]

    black = plane(0)
    across, down = ((np.arange(side, dtype=np.float32) + 0.5) / side for side in size)
    with np.errstate(all="ignore"):
        columns, rows = (
            (plane(ramp * whites) - black) / (plane(whites) - black)
            for ramp, whites in ((across, _whites(down)[:, None]), (down[:, None], _whites(across)))
        )
    (left, right), (top, bottom) = _ends(columns, size[0]), _ends(rows.T, size[1])
    return left, top, right, bottom


def _whites(places: np.ndarray) -> np.ndarray:
    """Give each line of a ramp another white, so that their errors of rounding cancel."""
    return np.rint(255 - _WHITES * np.abs(_WAVES * places % 2 - 1))


def _ends(shares: np.ndarray, side: int) -> tuple[int, int]:
    """Return where the rows of ``shares`` begin and end in the image. Padding is NaN in them."""
    is_image = np.isfinite(shares)
    row = np.where(is_image, shares, 0).sum(axis=0) / is_image.sum(axis=0).clip(1)
    places = np.flatnonzero(is_image.any(axis=0))
    # Resampling bends the ramp near its ends.
    places = places[len(places) // 8 : len(places) - len(places) // 8]
    if len(places) < 2:
        raise PipelineError(_UNPLACED)
    slope, start = np.polyfit(places + 0.5, row[places], 1)
    error = np.abs(shares[:, places] - start - slope * (places + 0.5))
    if slope * len(row) < _MOST_ERROR or np.nanmedian(error) > max(_MOST_ERROR, 1 / side):
        raise PipelineError(_UNPLACED)
    # The image's own edges fall between the input's pixels, and most often on its edges.
    near, far = (
        edge if abs(found - edge) < _ON_THE_EDGE else round(found)
        for found, edge in ((-start / slope, 0), ((1 - start) / slope, len(row)))
    )
    scale = side / max(far - near, 1)
    return round(-near * scale), round((len(row) - near) * scale)


def cut_out(values: np.ndarray, box: Box, fill: int) -> np.ndarray:
    """Return the part of a map inside a box, with ``fill`` where the box reaches beyond it."""
    (left, top, right, bottom), (height, width) = box, values.shape
    if box == (0, 0, width, height):
        return values
    inside = values[max(top, 0) : bottom, max(left, 0) : right]
    margins = np.clip([(-top, bottom - height), (-left, right - width)], 0, None)
    return np.pad(inside, margins, constant_values=fill)
