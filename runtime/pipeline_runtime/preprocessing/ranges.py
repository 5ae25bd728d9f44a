"""Whether an input lies outside the values that a model was judged on."""

import numpy as np

from pipeline_runtime.signature import ValueRange

# A fresh sample of the same kind often sets a new record, but seldom by this much.
_LARGER, _FAINTER = 1.25, 8


def is_larger(sample: np.ndarray, judged: ValueRange) -> bool:
    """Tell whether a sample reaches clearly further than any that was judged."""
    low, high, rms = measures_of(sample) or (0, 0, 0)
    # Both ends share one margin, since a bound of zero, as after a ReLU, would get none.
    margin = (_LARGER - 1) * max(abs(judged.low), abs(judged.high))
    is_beyond = low < judged.low - margin or high > judged.high + margin
    return is_beyond or (sample.size > 1 and rms > _LARGER * judged.most_rms)


def is_fainter(sample: np.ndarray, judged: ValueRange) -> bool:
    """Tell whether a sample is so faint that fixed scales would round most of it away."""
    *_, rms = measures_of(sample) or (0,)
    return sample.size > 1 and 0 < _FAINTER * rms < judged.least_rms


def measures_of(sample: np.ndarray) -> tuple[float, float, float] | None:
    """Return the least, the greatest and the root mean square of its finite values."""
    values = np.ravel(sample)
    if not (values.size and np.isfinite(ends := (values.min(), values.max())).all()):
        values = values[np.isfinite(values)]
        return measures_of(values) if values.size else None
    rms = np.sqrt(np.einsum("i,i", values, values, dtype=np.float64) / values.size)
    return float(ends[0]), float(ends[1]), float(rms)
