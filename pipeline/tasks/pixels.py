"""A sample of the pixels of an output that would take gigabytes to store whole."""

from functools import lru_cache

import numpy as np

_VALUES, _FEWEST, _MOST = 2**15, 64, 1024


def some_pixels(planes: np.ndarray) -> np.ndarray:
    """Turn ``[images, channels, height, width]`` into ``[images, pixels, channels]``.

    Maps of one shape give the same pixels. NaN in any other pixel still shows.
    """
    flat = planes.reshape(*planes.shape[:2], -1)
    count = min(max(_VALUES // flat.shape[1], _FEWEST), _MOST)
    chosen = np.ascontiguousarray(flat[:, :, _places(flat.shape[2], count)].swapaxes(1, 2))
    for own, whole in zip(chosen, flat, strict=True):
        if np.isfinite(own).all() and not (is_finite := np.isfinite(whole).all(axis=0)).all():
            own[0] = whole[:, is_finite.argmin()]
    return chosen


@lru_cache(maxsize=256)
def _places(pixels: int, count: int) -> np.ndarray:
    """Draw one pixel from each of ``count`` equal stretches, since a grid could miss stripes."""
    if pixels <= count:
        return np.arange(pixels)
    # The legacy generator's stream is frozen, so later releases draw the same ones.
    return ((np.arange(count) + np.random.RandomState(0).rand(count)) * pixels / count).astype(int)
