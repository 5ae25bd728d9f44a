"""Counting a tensor's values in fixed bins, so that its range can be chosen afterwards."""

import numpy as np

# A float32 without its last 18 bits names a bin at most 3% wide, whatever the tensor's range.
_DROPPED_BITS = 18
_BINS = 1 << (32 - _DROPPED_BITS)


class Histogram:
    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)
        self.low = self.high = 0.0
        """The exact extremes, or zero on a side that has no values."""
        self.rows = 0
        """How many values each channel has shown."""

    def observe(self, tensor: np.ndarray) -> None:
        bins = tensor.reshape(-1).view(np.uint32) >> _DROPPED_BITS
        self._counts += np.bincount(bins, minlength=_BINS)
        self.rows += tensor.size // tensor.shape[1]
        low, high = tensor.min(initial=0), tensor.max(initial=0)
        if not np.isfinite([low, high]).all():
            finite = tensor[np.isfinite(tensor)]
            low, high = finite.min(initial=0), finite.max(initial=0)
        self.low, self.high = min(self.low, float(low)), max(self.high, float(high))

    def filled(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each filled bin's edge farthest from zero, and its count.

        Zero's bin gives zero.
        """
        bins = np.flatnonzero(self._counts).astype(np.uint32)
        edges = ((bins << _DROPPED_BITS) | ((1 << _DROPPED_BITS) - 1)).view(np.float32)
        edges[bins % (_BINS // 2) == 0] = 0
        finite = np.isfinite(edges)
        return edges[finite].astype(np.float64), self._counts[bins[finite]]
