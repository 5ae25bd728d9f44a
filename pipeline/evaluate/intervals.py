"""Estimates with 95% confidence intervals."""

from collections.abc import Callable
from math import ceil, exp, hypot, log, log10, sqrt
from statistics import NormalDist

import numpy as np
from pydantic import BaseModel

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 1000
_MOST_SAMPLES = 10**7

FEWEST_FOR_MEDIAN = 6
"""The range of fewer values holds the true median less than 95% of the time."""


class Estimate(BaseModel, frozen=True):
    value: float
    low: float
    high: float
    n: int

    @classmethod
    def exact(cls, value: float, n: int = 1) -> "Estimate":
        return cls(value=value, low=value, high=value, n=n)

    def __neg__(self) -> "Estimate":
        return Estimate(value=-self.value, low=-self.high, high=-self.low, n=self.n)


def rate(hits: np.ndarray) -> Estimate:
    """Estimate a rate with Wilson's score interval, which stays honest at 0% and 100%."""
    n, share = len(hits), float(np.mean(hits))
    centre = share + _Z**2 / (2 * n)
    spread = _Z * sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2))
    low, high = ((centre + sign * spread) / (1 + _Z**2 / n) for sign in (-1, 1))
    return Estimate(value=share, low=min(max(low, 0), share), high=max(min(high, 1), share), n=n)


def pooled_rate(counts: np.ndarray) -> Estimate | None:
    """Estimate a rate from each sample's hits and trials, which may all go wrong together."""
    hits, trials = counts.sum(axis=0)
    if not trials:
        return None
    apart, counts = rate(np.arange(trials) < hits), counts[counts[:, 1] > 0]
    together = bootstrap(lambda chosen: np.divide(*counts[chosen].sum(axis=0)), len(counts))
    low, high = min(apart.low, together.low), max(apart.high, together.high)
    return together.model_copy(update={"low": low, "high": high})


def paired_drop(before: np.ndarray, after: np.ndarray) -> Estimate:
    """Estimate the fall in a rate on the same samples, with Tango's score interval.

    Unlike a normal approximation, it keeps its width when few or no samples differ. Rare counts
    have a long tail away from zero, so the bound nearer zero gives up half a sample. Without that,
    406 samples would fail a model that is exactly at a budget of 1% more than 5% of the time.
    """
    n = len(before)
    lost, gained = int(np.sum(before & ~after)), int(np.sum(~before & after))

    def is_plausible(drop: float) -> bool:
        # The likeliest share of gained samples, were the true drop this one.
        linear = drop * (2 * n - lost + gained) - lost - gained
        root = sqrt(max(linear**2 + 8 * n * gained * drop * (1 - drop), 0))
        variance = n * ((root - linear) / (2 * n) + drop * (1 - drop))
        excess = lost - gained - n * drop
        allowance = 0.5 if excess * drop > 0 else 0
        return max(abs(excess) - allowance, 0) ** 2 <= _Z**2 * variance

    def edge(inside: float, outside: float) -> float:
        for _ in range(50):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_plausible(middle) else (inside, middle)
        return inside

    value = (lost - gained) / n
    return Estimate(value=value, low=edge(value, -1), high=edge(value, 1), n=n)


def bootstrap(statistic: Callable[[np.ndarray], float], n: int) -> Estimate:
    """Estimate a statistic by a seeded percentile bootstrap.

    ``statistic`` takes the indices of the samples to use.
    """
    random = np.random.default_rng(0)
    value = float(statistic(np.arange(n)))
    if np.isnan(value):
        value = 0.0  # a correlation of constant outputs
    resampled = [statistic(random.integers(0, n, n)) for _ in range(_RESAMPLES)]
    low, high = np.nanpercentile([value, *resampled], [2.5, 97.5])
    return Estimate(value=value, low=min(low, value), high=max(high, value), n=n)


def mean(values: np.ndarray) -> Estimate:
    return bootstrap(lambda chosen: values[chosen].mean(), len(values))


def skewed_mean(values: np.ndarray) -> Estimate:
    """Estimate the mean of values with a long tail, which a bootstrap of few samples underrates.

    This is the gamma interval of Fay and Feuer, whose upper end allows for one more of the largest
    value.
    """
    from scipy.special import gammaincinv

    def quantile(total: float, variance: float, level: float) -> float:
        return variance / total * gammaincinv(total**2 / variance, level) if variance else total

    n, largest = len(values), float(values.max())
    total, variance = float(values.sum()), float(values.var() * n)
    low = quantile(total, variance, 0.025) / n
    high = quantile(total + largest, variance + largest**2, 0.975) / n
    return Estimate(value=total / n, low=min(low, total / n), high=max(high, total / n), n=n)


def root_ratio(squares: Estimate, divisors: np.ndarray) -> Estimate:
    """Estimate the root of a mean that was divided by the uncertain mean of ``divisors``."""
    doubt = _Z * divisors.std() / max(divisors.mean() * sqrt(len(divisors)), 1e-300)
    value, low, high = (max(x, 1e-300) for x in (squares.value, squares.low, squares.high))
    below, above = (hypot(log(edge / value), doubt) for edge in (low, high))
    root = sqrt(squares.value)
    return Estimate(value=root, low=root / exp(below / 2), high=root * exp(above / 2), n=squares.n)


def median(values: np.ndarray) -> Estimate:
    """Estimate the median between two order statistics, which holds for any distribution."""
    ordered, n = np.sort(values), len(values)
    rank = max(int((n + 1 - _Z * sqrt(n)) / 2) - 1, 0)
    return Estimate(value=np.median(ordered), low=ordered[rank], high=ordered[-1 - rank], n=n)


def allow_for_unseen_flips(estimate: Estimate) -> Estimate:
    """Widen an interval as Wilson's does, since resampling cannot draw unseen flips."""
    half = _doubt(estimate.n) / 2
    below, above = (
        half + sqrt((edge - estimate.value) ** 2 + half**2)
        for edge in (estimate.low, estimate.high)
    )
    return estimate.model_copy(
        update={"low": estimate.value - below, "high": estimate.value + above}
    )


def samples_needed(estimate: Estimate, limit: float, has_flips: bool) -> int | None:
    """Estimate how many samples would clear the limit at this value, or ``None`` if too many."""
    gap = abs(limit - estimate.value)
    width = max(estimate.high - estimate.value, estimate.value - estimate.low)
    # One part of the width shrinks with the root of n; that owed to unseen flips, with n.
    spread = estimate.n * max(width**2 - has_flips * width * _doubt(estimate.n), 0)
    if spread + has_flips * gap * _Z**2 >= _MOST_SAMPLES * gap**2:
        return None
    needed = max((spread + has_flips * gap * _Z**2) / gap**2, estimate.n * 1.1)
    unit = 10 ** max(int(log10(needed)) - 1, 0)
    return ceil(needed / unit) * unit


def _doubt(n: int) -> float:
    """Return the upper bound of a rate that was never seen."""
    return _Z**2 / (n + _Z**2)


def difference(first: Estimate, second: Estimate) -> Estimate:
    """Estimate the difference of two independent estimates, by Newcombe's method."""
    value = first.value - second.value
    return Estimate(
        value=value,
        low=value - hypot(first.value - first.low, second.high - second.value),
        high=value + hypot(first.high - first.value, second.value - second.low),
        n=min(first.n, second.n),
    )
