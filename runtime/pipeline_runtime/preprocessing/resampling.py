"""Resizing 8-bit pictures to the very values that torchvision gives, with NumPy alone.

Each axis is filtered in turn, the width first. A new pixel is a weighted sum of the old ones near
it, with weights that are rounded to 16 bits, and is itself rounded to 8 bits. Pillow's weights have
more bits, so it gives some pixels another value, which can be enough to change a model's answer.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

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
# BLAS multiplies this much without waking its threads, which would spin beside the model's.
_PRODUCTS_A_CALL = 2**18


def resampled(planes: np.ndarray, height: int, width: int, resample: int) -> np.ndarray:
    """Resize an array of ``[channels, height, width]``."""
    narrow = _along_rows(planes, width, resample)
    return _along_rows(narrow.swapaxes(1, 2), height, resample).swapaxes(1, 2)


def _along_rows(planes: np.ndarray, size: int, resample: int) -> np.ndarray:
    if planes.shape[2] == size:
        return planes
    result = np.empty_like(planes, shape=(*planes.shape[:2], size))
    for new, old, weights in _blocks(planes.shape[2], size, resample):
        count = max(_PRODUCTS_A_CALL // weights.size, 1)
        for rows in (slice(at, at + count) for at in range(0, planes.shape[1], count)):
            sums = planes[:, rows, old].astype(np.float64) @ weights
            sums += 0.5
            result[:, rows, new] = sums.clip(0, 255, out=sums)
    return result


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
