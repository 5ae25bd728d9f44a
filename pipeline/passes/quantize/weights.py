"""Per-channel int8 weights that cannot saturate.

Without VNNI, x86 multiplies uint8 by int8 and adds each two neighbouring products in 16 bits. With
activations up to 255, that is safe when the weights in rows 2k and 2k+1 that share a sign add up to
at most 128 in magnitude: 255 × 128 < 2¹⁵. That costs far less than halving every weight's range.
"""

from dataclasses import dataclass

import numpy as np

PAIR_LIMIT = 128
_LARGEST = 127
# A finer step for all of a column's weights is worth clipping its few largest.
_CLIPPING = (1.0, 0.93, 0.86, 0.79)


@dataclass(frozen=True)
class Int8Weight:
    values: np.ndarray
    """``[inputs, outputs]``"""
    scales: np.ndarray
    """``[outputs]``"""

    def restored(self) -> np.ndarray:
        return self.values * self.scales


def column_steps(weight: np.ndarray) -> np.ndarray:
    """The finest step for each column that clips nothing."""
    paired = len(weight) // 2 * 2
    sums = np.abs(weight[0:paired:2] + weight[1:paired:2]).max(axis=0, initial=0)
    steps = np.maximum(np.abs(weight).max(axis=0) / _LARGEST, sums / PAIR_LIMIT)
    return np.where(steps > 1e-30, steps, 1).astype(np.float32)


def quantize_weight(weight: np.ndarray, input_variance: np.ndarray | None = None) -> Int8Weight:
    """Each column gets the step with the least output error, given how much each input varies."""
    weight = np.ascontiguousarray(weight)
    steps = column_steps(weight)
    if input_variance is not None:
        errors = [
            input_variance @ np.square(_rounded(weight / (steps * c)) * (steps * c) - weight)
            for c in _CLIPPING
        ]
        steps = steps * np.array(_CLIPPING, np.float32)[np.argmin(errors, axis=0)]
    return Int8Weight(_rounded(weight / steps).astype(np.int8), steps)


def _rounded(exact: np.ndarray) -> np.ndarray:
    """The nearest integers that respect the pair limit."""
    values = np.rint(exact).clip(-_LARGEST, _LARGEST)
    paired = len(values) // 2 * 2
    even, odd = values[0:paired:2], values[1:paired:2]
    over = np.nonzero(np.abs(even + odd) > PAIR_LIMIT)
    total = even[over] + odd[over]
    limit = np.sign(total) * PAIR_LIMIT
    even[over] -= np.trunc((total - limit) / 2)
    odd[over] = limit - even[over]
    return values
