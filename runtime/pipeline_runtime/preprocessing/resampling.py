"""Resizing 8-bit pictures to the very values that torchvision gives, with NumPy alone.

Each axis is filtered in turn, the width first. A new pixel is a weighted sum of the old ones near
it, with weights that are rounded to 16 bits, and is itself rounded to 8 bits. Pillow's weights have
more bits, so it gives some pixels another value, which can be enough to change a model's answer.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
from PIL import Image

_Filter = Callable[[np.ndarray], np.ndarray]


def _cubic(x: np.ndarray) -> np.ndarray:
    near, far = (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
    return np.where(x < 1, near, far)


FILTERS: dict[int, tuple[int, _Filter]] = {
    1: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    2: (1, lambda x: 1 - x),
    3: (2, _cubic),
}
"""Under Pillow's numbers: each filter's reach, and its weight at a distance within that."""

_MOST_BITS, _LARGEST_WEIGHT = 22, 2**15
_EXACT_IN_FLOAT32, _LOW_PART = 2**24, 2**7
# A block's weights are a small dense matrix, where those of a whole axis would be mostly zeros.
_NEW_PIXELS_A_BLOCK = 4
# A strip stays in the cache, and its products are too small for BLAS to wake its threads.
_PIXELS_A_STRIP, _MOST_LINES = 2**18, 48


def resampled(image: Image.Image, height: int, width: int, resample: int) -> np.ndarray:
    """Return a resized grey or RGB picture as an array of ``[channels, height, width]``."""
    # Pillow keeps a colour in four bytes, which are quickest to fetch and to move as one number.
    layout, pixel = ("L", np.uint8) if image.mode == "L" else ("RGBX", np.uint32)
    columns, result = np.empty((width, image.height), pixel), np.empty((height, width), pixel)
    for rows in _strips(image.height, image.width):
        strip = image.crop((0, rows.start, image.width, rows.stop)).tobytes("raw", layout)
        lines = np.frombuffer(strip, pixel).reshape(-1, image.width)
        columns[:, rows] = _filtered_and_turned(lines, width, resample)
    for some in _strips(width, image.height):
        result[:, some] = _filtered_and_turned(columns[some], height, resample)
    return np.moveaxis(result.view(np.uint8).reshape(height, width, -1), 2, 0)[:3]


def _strips(count: int, pixels_each: int) -> Iterator[slice]:
    step = min(max(_PIXELS_A_STRIP // pixels_each, 1), _MOST_LINES)
    return (slice(at, min(at + step, count)) for at in range(0, count, step))


def _filtered_and_turned(lines: np.ndarray, size: int, resample: int) -> np.ndarray:
    """Resize each row to ``size`` pixels, and return it as a column."""
    if lines.shape[1] == size:
        return lines.T
    places, weights, bits = _blocks(lines.shape[1], size, resample)
    values = np.ascontiguousarray(lines.T).take(places, axis=0).view(np.uint8)
    parts = (weights @ values.astype(weights.dtype)).astype(np.int32)
    sums = parts[:, :_NEW_PIXELS_A_BLOCK] + (1 << bits >> 1)
    if parts.shape != sums.shape:
        sums += parts[:, _NEW_PIXELS_A_BLOCK:]
    sums >>= bits
    return sums.clip(0, 255).astype(np.uint8).view(lines.dtype).reshape(-1, len(lines))[:size]


@lru_cache(maxsize=256)
def _blocks(before: int, after: int, resample: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the old pixels that each block of new ones reads, and their fixed-point weights."""
    places, weights, bits = _weights(before, after, resample)
    blocks, rows = np.divmod(np.arange(after)[:, np.newaxis], _NEW_PIXELS_A_BLOCK)
    starts = places[::_NEW_PIXELS_A_BLOCK, 0]
    offsets = places - starts[blocks]
    dense = np.zeros((len(starts), _NEW_PIXELS_A_BLOCK, offsets.max() + 1))
    dense[blocks, rows, offsets] = weights
    read = starts[:, np.newaxis] + np.arange(dense.shape[2])
    return read.clip(max=before - 1), _for_exact_sums(dense), bits


def _for_exact_sums(weights: np.ndarray) -> np.ndarray:
    """Return whole weights in the quickest form that rounds no sum of 8-bit values.

    That is float32, then float32 with their high parts above their low parts, then float64.
    """

    def fits(part: np.ndarray) -> bool:
        return 255 * np.abs(part).sum(axis=-1).max() < _EXACT_IN_FLOAT32

    if fits(weights):
        return weights.astype(np.float32)
    high = np.rint(weights / _LOW_PART)
    low = weights - high * _LOW_PART
    return (
        np.hstack([weights - low, low], dtype=np.float32) if fits(high) and fits(low) else weights
    )


def _weights(before: int, after: int, resample: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the old pixels that each new one reads, and their weights in fixed point."""
    reach, shape = FILTERS[resample]
    scale = before / after
    spread, centres = max(scale, 1), scale * (np.arange(after)[:, np.newaxis] + 0.5)
    firsts = (centres - reach * spread + 0.5).astype(int).clip(0)
    ends = (centres + reach * spread + 0.5).astype(int).clip(max=before)
    places = firsts + np.arange((ends - firsts).max())
    distances = np.abs((places - centres + 0.5) * (1 / spread))
    weights = np.where((places < ends) & (distances < reach), shape(distances), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    fitting = (
        n for n in range(_MOST_BITS) if int(weights.max() * 2 ** (n + 1) + 0.5) >= _LARGEST_WEIGHT
    )
    bits = next(fitting, _MOST_BITS)
    return places, np.trunc(weights * 2**bits + np.copysign(0.5, weights)), bits
