"""How far one output is from fp32's, as a share of how much fp32's varies.

With ``x`` for fp32's output of a sample, ``y`` for the final model's and ``c`` for the median over
samples, a sample's error is ``|y − x|`` over the typical ``|x − c|``. An offset does not enlarge
that divisor, and a change of scale does enlarge the dividend. The typical length is taken with the
longest 2% cut short, so that no single sample hides the others. One large channel could still hide
the rest, so the error is also taken for each channel alone.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel, Field
from scipy.special import log_softmax

from pipeline.evaluate.distance import mean_along, row_kl
from pipeline.evaluate.intervals import Estimate, root_ratio, skewed_mean

_CENTRE_ROWS, _CENTRE_VALUES = 256, 2**18
_FEWEST_ROWS, _FEWEST_FOR_CELLS = 8, 30
_TYPICAL_QUANTILE = 0.98
# A sample this many times further out than usual may have as much more error.
_FAR_OUT = 3
_WORST_SHARE = 0.002
# Up to this many channels may each have a unit of their own.
_FEW_CHANNELS = 16
# Below this share of its size, an output's variation is float32's rounding.
_CONSTANT = 1e-6


@dataclass(frozen=True)
class OutputRows:
    """Some samples' outputs, as ``[samples, rows, *channels]``. A row is a token, for example."""

    expected: np.ndarray
    actual: np.ndarray
    real: np.ndarray
    """``[samples, rows]``: which rows are not padding."""


@dataclass(frozen=True)
class View:
    """The form in which an output's differences matter."""

    transform: Callable[[np.ndarray], np.ndarray] = lambda values: values
    is_centred: bool = True
    """Whether only the variation between samples counts as its size."""
    least_channel: float = 0
    """A channel that varies less is treated as if it varied this much."""


class OutputError(BaseModel, frozen=True):
    overall: Estimate
    """The root of the samples' mean squared error."""
    worst_channel: float
    """The error of the worst channel, or of the worst place, such as the last token."""
    worst_samples: float
    """The least among the worst one in 500."""
    is_constant: bool = Field(False, exclude=True)


def without_row_offsets(values: np.ndarray) -> np.ndarray:
    """Subtract each row's mean, since softmax ignores what is added to a whole row."""
    return values - values.mean(axis=-1, keepdims=True) if values.shape[-1] > 1 else values


def log_odds(chances: np.ndarray) -> np.ndarray:
    """Return log-odds that level off where float16 can no longer tell a chance from 0 or 1."""
    chances = chances.clip(0, 1)
    return np.log((chances + 1e-5) / (1 - chances + 1e-3))


def output_error(batches: Callable[[], Iterable[OutputRows]], view: View) -> OutputError:
    def viewed() -> Iterator[OutputRows]:
        for rows in batches():
            yield OutputRows(view.transform(rows.expected), view.transform(rows.actual), rows.real)

    centre = _centre(viewed())
    sizes = _by_sample(viewed(), lambda rows: rows.expected)
    spreads = _by_sample(viewed(), lambda rows: rows.expected - centre)
    is_constant = _typical(spreads) <= _CONSTANT**2 * _typical(sizes)
    if not view.is_centred or is_constant:
        centre, spreads = np.zeros_like(centre), sizes
    divisors = np.maximum(spreads / _FAR_OUT**2, max(_typical(spreads), 1e-30))
    errors = _by_sample(viewed(), lambda rows: rows.actual - rows.expected) / divisors
    return OutputError(
        overall=root_ratio(skewed_mean(errors), spreads.clip(max=_FAR_OUT**2 * divisors.min())),
        worst_channel=max(
            _worst_channel(viewed(), centre, divisors.min() / divisors, view),
            _worst_place(viewed(), centre, divisors.min()),
        ),
        is_constant=is_constant,
        worst_samples=np.sqrt(np.sort(errors)[-math.ceil(_WORST_SHARE * len(errors))]),
    )


def divergence(batches: Iterable[OutputRows]) -> Estimate:
    """Return the mean KL between the softmaxes of each real row."""
    means = []
    for rows in batches:
        log_p, log_q = (log_softmax(x, axis=-1) for x in (rows.expected, rows.actual))
        means.append(_mean_of_real(row_kl(log_p, log_q), rows.real))
    return skewed_mean(np.concatenate(means))


def _mean_of_real(values: np.ndarray, real: np.ndarray) -> np.ndarray:
    by_row = values.reshape(*real.shape, math.prod(values.shape[2:])).mean(axis=2)
    return (by_row * real).sum(axis=1) / real.sum(axis=1).clip(1)


def _by_sample(
    batches: Iterable[OutputRows], part: Callable[[OutputRows], np.ndarray]
) -> np.ndarray:
    """Return each sample's mean square."""
    return np.concatenate([_mean_of_real(part(rows) ** 2, rows.real) for rows in batches])


def _typical(squares: np.ndarray) -> float:
    longest = np.quantile(squares, _TYPICAL_QUANTILE, method="lower") or squares.max()
    return float(np.minimum(squares, longest).mean())


def _centre(batches: Iterable[OutputRows]) -> np.ndarray:
    """Return the median row of the first samples, which were drawn at random."""
    seen: list[np.ndarray] = []
    for rows in batches:
        seen.append(rows.expected[rows.real])
        count, size = sum(map(len, seen)), sum(part.size for part in seen)
        if count >= _CENTRE_ROWS or (size >= _CENTRE_VALUES and count >= _FEWEST_ROWS):
            break
    every = np.concatenate(seen)
    return np.median(every, axis=0, overwrite_input=True) if len(every) else every.sum(axis=0)


def _worst_channel(
    batches: Iterable[OutputRows], centre: np.ndarray, weights: np.ndarray, view: View
) -> float:
    """Return the worst relative error along any fixed axis, or of any single cell.

    ``weights`` keep far-out samples from dominating.
    """
    sums, done = np.zeros((3, *centre.shape)), 0
    for rows in batches:
        shares = rows.real / rows.real.sum(axis=1, keepdims=True).clip(1)
        shares = shares * weights[done : done + len(shares), np.newaxis] / weights.sum()
        parts = rows.actual - rows.expected, rows.expected - centre, rows.expected
        sums += [np.tensordot(shares, part**2, 2) for part in parts]
        done += len(shares)
    worst = 0.0
    along = [np.array([mean_along(x, axis) for x in sums]) for axis in range(centre.ndim)]
    each = [sums.reshape(3, -1)] if centre.ndim > 1 and len(weights) >= _FEWEST_FOR_CELLS else []
    for error, spread, size in (*along, *each):
        spread = np.where(spread > _CONSTANT**2 * size, spread, np.where(size, size, spread.mean()))
        if len(error) > _FEW_CHANNELS or not view.is_centred:
            # Rounding noise is alike in all of them, and would swamp one that is nearly dead.
            spread = np.maximum(spread, max(np.median(spread) / 4, _typical(spread) / 100))
        worst = max(worst, (error / np.maximum(spread, view.least_channel**2 + 1e-30)).max())
    return float(np.sqrt(worst))


def _worst_place(batches: Iterable[OutputRows], centre: np.ndarray, typical: float) -> float:
    """Return the error at the worst position among the rows.

    A model is often read at one token alone, whose error the others would average away.
    """
    totals, samples = np.zeros((2, 1)), 0
    for rows in batches:
        if rows.real.shape[1] < 2:
            continue
        error, spread = (
            (x**2).reshape(*rows.real.shape, -1).mean(axis=2)
            for x in (rows.actual - rows.expected, rows.expected - centre)
        )
        error = error / np.maximum(spread / _FAR_OUT**2, typical)
        places = rows.real.cumsum(axis=1)
        # Counted from 1 among the real rows, with the last one also at 0.
        is_last = rows.real & (places == places[:, -1:])
        at = np.r_[places[rows.real], np.zeros(is_last.sum(), int)]
        length = max(at.max(initial=0) + 1, totals.shape[1])
        totals = np.pad(totals, [(0, 0), (0, length - totals.shape[1])])
        totals[0] += np.bincount(at, np.r_[error[rows.real], error[is_last]], length)
        totals[1] += np.bincount(at, minlength=length)
        samples += len(error)
    sums, counts = totals
    is_common = counts >= max(samples / 4, _FEWEST_ROWS)
    return float(np.sqrt((sums[is_common] / counts[is_common]).max(initial=0)))
