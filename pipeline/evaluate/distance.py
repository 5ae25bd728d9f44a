"""The measures of distance from fp32 that the quantizer, the tuning and the verdict build on.

``kl_terms`` and ``row_kl`` compare distributions. ``relative_squared_error`` is one number for a
whole output, by which layers are ranked. ``Noise`` is what the quantizer's guard holds a model to.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.special import log_softmax

# The variation is the smaller of the two, and one channel's is known only roughly.
_VARIATION_SLACK, _CHANNEL_SLACK = 4, 16
# A group with a smaller share of the channels gets as much slack as one channel.
_FEW = 0.05
# Channels are unlike where the next one's variance is this many times larger.
_GAP = 16
# Below this share of its energy, a channel's variation is float32's rounding.
_CONSTANT = 1e-10
# These stand in for a value, and for a relative squared error, that is no longer finite.
_RUINED, _RUINED_ERROR = 1e15, 1e6


def log_probabilities(rows: np.ndarray, like: np.ndarray | None = None) -> np.ndarray:
    """Return the log-probabilities of rows of logits or of probabilities.

    Which of the two they are is judged from ``like``, or else from the rows themselves.
    """
    like = rows if like is None else like
    are_probabilities = (like >= 0).all() and np.allclose(like.sum(axis=1), 1, atol=1e-4)
    return log_softmax(np.log(np.maximum(rows, 1e-30)) if are_probabilities else rows, axis=1)


def kl_terms(log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    """Return each class's term of KL(p ‖ q)."""
    return np.exp(log_p) * (log_p - log_q)


def row_kl(log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    """Return KL(p ‖ q) for each distribution along the last axis."""
    return kl_terms(log_p, log_q).sum(axis=-1).clip(0)


def relative_squared_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the squared error as a share of the energy, wherever ``expected`` is finite."""
    usable = np.isfinite(expected)
    energy = max(np.square(expected[usable]).sum(), 1e-30)
    error = np.square((actual - expected)[usable]).sum() / energy
    return float(error) if error < _RUINED_ERROR else _RUINED_ERROR


class Noise:
    """Measures an output's noise, in multiples of what is allowed.

    One ratio of signal to noise is fooled by an offset, and by large channels beside small ones. So
    the noise is held against the output's variation as well as its size, and each group of channels
    that vary alike is held to both by itself. The multiples of independent errors add up.
    """

    def __init__(self, expected: Sequence[np.ndarray], allowed: float) -> None:
        """Take the float model's output in each run, with NaN where it means nothing."""
        self._expected, self._allowed = expected, allowed
        sizes = np.array([x.shape for x in expected]).T
        self._pooled = tuple(i for i, n in enumerate(sizes) if i == 0 or np.ptp(n))
        centre = self._mean(expected)
        size = self._mean(np.square(x, dtype=np.float64) for x in expected)
        variation = self._mean((x - centre) ** 2 for x in expected)
        above_one = self._mean((x < 0) | (x > 1) for x in expected)
        self._axes = [i for i, n in enumerate(size.shape) if n > 1] or [0]
        self._channels = []
        for axis in self._axes:
            energy, varies, is_wide = (mean_along(x, axis) for x in (size, variation, above_one))
            varies = np.where(varies > _CONSTANT * energy, varies, energy)
            self._channels.append((_groups(varies, is_wide > 0), energy, varies))

    def multiples(self, actual: Sequence[np.ndarray]) -> np.ndarray:
        """Return the noise by each of the measures. ``actual`` may hold only the first runs."""
        pairs = zip(self._expected, actual, strict=False)
        noise = self._mean(_squared_error(x, y) for x, y in pairs)
        found = []
        for axis, (groups, energy, varies) in zip(self._axes, self._channels, strict=True):
            each = mean_along(noise, axis)
            total = np.bincount(groups, each)
            is_few = np.bincount(groups) < _FEW * len(groups)
            slack = np.where(is_few, _CHANNEL_SLACK, _VARIATION_SLACK)
            found += [
                _share(total, np.bincount(groups, energy)),
                _share(total, np.bincount(groups, varies) * slack),
                np.median(_share(each, varies * _CHANNEL_SLACK), keepdims=True),
            ]
        return np.concatenate(found) / self._allowed

    def _mean(self, runs: Iterable[np.ndarray]) -> np.ndarray:
        """Average over the samples, and over the axes whose length varies."""
        total = count = np.zeros(())
        for x in runs:
            total = total + np.nansum(x, self._pooled, np.float64, keepdims=True)
            count = count + np.sum(~np.isnan(x), self._pooled, keepdims=True)
        return total / np.maximum(count, 1)


def _squared_error(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    if actual.shape != expected.shape:
        return np.full(expected.shape, np.nan)
    actual = np.nan_to_num(actual.astype(np.float64), nan=_RUINED, posinf=_RUINED, neginf=_RUINED)
    return (actual - expected) ** 2


def mean_along(cells: np.ndarray, axis: int) -> np.ndarray:
    """Return the mean at each position along one axis, over all the other axes."""
    return np.moveaxis(cells, axis, 0).reshape(cells.shape[axis], -1).mean(axis=1)


def _groups(variances: np.ndarray, is_wide: np.ndarray) -> np.ndarray:
    """Number the groups of channels that vary alike.

    Probabilities stay together: nobody reads a small one to more digits than a large one.
    """
    order = np.argsort(variances, kind="stable")
    is_gap = (variances[order][1:] > _GAP * variances[order][:-1]) & is_wide[order][1:]
    return np.r_[0, np.cumsum(is_gap)][np.argsort(order)]


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros_like(part), where=whole > 0)
