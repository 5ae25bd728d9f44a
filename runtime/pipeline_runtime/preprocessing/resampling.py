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
# A block's weights are a small dense matrix, where those of a whole axis would be mostly zeros.
_OLD_PIXELS_A_BLOCK, _FEWEST_A_BLOCK = 32, 8
# A strip stays in the cache, and its products are too small for BLAS to wake its threads.
_VALUES_A_STRIP, _MOST_LINES = 2**17, 64


def resampled(image: Image.Image, height: int, width: int, resample: int) -> np.ndarray:
    """Return the resized picture as an array of ``[channels, height, width]``."""
    channels = len(image.getbands())
    columns = np.empty((channels, width, image.height), np.uint8)
    for rows in _strips(image.height, channels * image.width):
        strip = planes_of(image.crop((0, rows.start, image.width, rows.stop)))
        columns[:, :, rows] = _along_rows(strip, width, resample).swapaxes(1, 2)
    result = np.empty((channels, height, width), np.uint8)
    for some in _strips(width, channels * image.height):
        result[:, :, some] = _along_rows(columns[:, some], height, resample).swapaxes(1, 2)
    return result


def planes_of(image: Image.Image) -> np.ndarray:
    return np.stack([np.asarray(band) for band in image.split()])


def _strips(count: int, values_each: int) -> Iterator[slice]:
    step = min(max(_VALUES_A_STRIP // values_each, 1), _MOST_LINES)
    return (slice(at, min(at + step, count)) for at in range(0, count, step))


def _along_rows(planes: np.ndarray, size: int, resample: int) -> np.ndarray:
    if planes.shape[2] == size:
        return planes
    rows = planes.astype(np.float64).reshape(-1, planes.shape[2])
    sums = np.empty((len(rows), size))
    for new, old, weights in _blocks(planes.shape[2], size, resample):
        np.matmul(rows[:, old], weights, out=sums[:, new])
    sums += 0.5
    return sums.clip(0, 255, out=sums).astype(np.uint8).reshape(*planes.shape[:2], size)


@lru_cache(maxsize=256)
def _blocks(before: int, after: int, resample: int) -> list[tuple[slice, slice, np.ndarray]]:
    """Return runs of new pixels, each with the old pixels that it reads and their weights."""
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
    unit = 2 ** next(fitting, _MOST_BITS)
    # These are exact in float64, and so are their sums.
    weights = np.trunc(weights * unit + np.copysign(0.5, weights)) / unit
    blocks, count = [], max(int(_OLD_PIXELS_A_BLOCK / spread), _FEWEST_A_BLOCK)
    for new in (slice(at, at + count) for at in range(0, after, count)):
        start, own = places[new].min(), places[new]
        dense = np.zeros((own.max() + 1 - start, len(own)))
        dense[own - start, np.arange(len(own))[:, np.newaxis]] = weights[new]
        blocks.append((new, slice(start, start + len(dense)), dense[: before - start]))
    return blocks
