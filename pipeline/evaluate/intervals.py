"""Estimates with 95% confidence intervals."""

from collections.abc import Callable
from math import sqrt
from statistics import NormalDist

import numpy as np
from pydantic import BaseModel

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 1000


class Estimate(BaseModel, frozen=True):
    value: float
    low: float
    high: float
    n: int


def rate(hits: np.ndarray) -> Estimate:
    """Wilson's score interval, which stays honest at 0% and 100%."""
    n, share = len(hits), float(np.mean(hits))
    centre = share + _Z**2 / (2 * n)
    spread = _Z * sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2))
    low, high = ((centre + sign * spread) / (1 + _Z**2 / n) for sign in (-1, 1))
    return Estimate(value=share, low=min(max(low, 0), share), high=max(min(high, 1), share), n=n)


def paired_drop(before: np.ndarray, after: np.ndarray) -> Estimate:
    """The fall in a rate on the same samples, with Tango's score interval.

    Unlike a normal approximation, it keeps its width when few or no samples differ.
    """
    n = len(before)
    lost, gained = int(np.sum(before & ~after)), int(np.sum(~before & after))

    def is_plausible(drop: float) -> bool:
        # The likeliest share of gained samples, were the true drop this one.
        linear = drop * (2 * n - lost + gained) - lost - gained
        root = sqrt(max(linear**2 + 8 * n * gained * drop * (1 - drop), 0))
        variance = n * ((root - linear) / (2 * n) + drop * (1 - drop))
        return (lost - gained - n * drop) ** 2 <= _Z**2 * variance

    def edge(inside: float, outside: float) -> float:
        for _ in range(50):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_plausible(middle) else (inside, middle)
        return inside

    value = (lost - gained) / n
    return Estimate(value=value, low=edge(value, -1), high=edge(value, 1), n=n)


def bootstrap(statistic: Callable[[np.ndarray], float], n: int) -> Estimate:
    """A seeded percentile bootstrap. ``statistic`` takes the indices of the samples to use."""
    random = np.random.default_rng(0)
    value = float(statistic(np.arange(n)))
    if np.isnan(value):
        value = 0.0  # a correlation of constant outputs
    resampled = [statistic(random.integers(0, n, n)) for _ in range(_RESAMPLES)]
    low, high = np.nanpercentile([value, *resampled], [2.5, 97.5])
    return Estimate(value=value, low=min(low, value), high=max(high, value), n=n)


def mean(values: np.ndarray) -> Estimate:
    return bootstrap(lambda chosen: values[chosen].mean(), len(values))
