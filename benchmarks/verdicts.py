"""How often a verdict is wrong when the true value is exactly at its goal.

Run it with ``python -m benchmarks.verdicts [MEASURE...]``. Each case draws one sample set from a
population whose true value is known, and measures it as a run would.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from multiprocessing import Pool
from typing import Any, Literal

import numpy as np
from scipy.special import ndtr

from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.metrics import measure_drop
from pipeline.evaluate.output_error import OutputRows, View, divergence, output_error
from pipeline.report import markdown
from pipeline.report.tables import Table
from pipeline.tasks import TASKS
from pipeline.tasks.ranking import too_few_of_a_class
from pipeline.tasks.scores import Statistic
from pipeline.verdict.goals import POINTS, Quantity, judge

Kind = Literal["rate", "stepped"]
Draw = Callable[[np.random.Generator, int], Estimate]

_SIZES = (200, 400, 600, 1000, 3000, 10_000)
_SMALL_SIZES = (50, 150, 400)
_BUDGET = 0.01
_FLIPS: list[tuple[Kind, float]] = [
    *(("rate", share) for share in (0.01, 0.02, 0.1, 0.3)),
    *(("stepped", share) for share in (0.01, 0.1)),
]
_TRIALS = {"rate": 20_000, "stepped": 1000}
_POPULATION = 1_000_000


def false_verdicts(
    n: int, disagreement: float, budget: float, kind: Kind, trials: int
) -> tuple[float, float]:
    """The shares of ``pass`` and ``fail`` when that share of samples is right in one model only."""
    lose, gain = (disagreement + budget) / 2, (disagreement - budget) / 2
    draws = np.random.default_rng(0).multinomial(n, [lose, gain, 1 - lose - gain], trials)
    shares = dict.fromkeys(("pass", "fail", "inconclusive"), 0.0)
    for (lost, gained, _), count in zip(*np.unique(draws, axis=0, return_counts=True), strict=True):
        before, after = np.arange(n) < n - gained, np.arange(n) >= lost
        drop = measure_drop(*(Statistic(np.mean, hits, kind) for hits in (before, after)))
        shares[judge("max_drop", budget * 100, "Drop", drop, POINTS).verdict] += count / trials
    return shares["pass"], shares["fail"]


@dataclass(frozen=True)
class Simulated:
    draw: Draw
    truth: Callable[[], float]
    trials: int = 500


def _paired(
    statistic: Callable[[np.ndarray], Any], tables: Callable[..., Any], sign: int = 1
) -> Simulated:
    """``tables`` draws both models' tables of a metric."""

    def draw(random: np.random.Generator, n: int) -> Estimate:
        both = tables(random, n)
        if set(labels := both[0][:, 1]) <= {0, 1} and too_few_of_a_class(labels):
            return Estimate(value=0, low=-1, high=1, n=n)
        drop = measure_drop(*map(statistic, both))
        return drop if sign > 0 else -drop

    def truth() -> float:
        old, new = map(statistic, tables(np.random.default_rng(1), _POPULATION))
        return sign * (old.function(old.table) - new.function(new.table))

    return Simulated(draw, cache(truth))


def _scores(share: float | None, noise: float) -> Callable[..., Any]:
    """Of a fair model and a noisier copy. With ``share``, that many labels are 1 and the rest 0."""

    def tables(random: np.random.Generator, n: int) -> list[np.ndarray]:
        truth, error, added = random.normal(size=(3, n))
        labels = truth if share is None else ndtr(truth) < share
        scores = (truth if share is None else -truth) + 0.6 * error
        return [np.c_[scores, labels], np.c_[scores + noise * added, labels]]

    return tables


def _label_counts(random: np.random.Generator, n: int) -> list[np.ndarray]:
    truth, error, added = random.normal(size=(3, n, 6))
    said = (truth + 0.4 * error + noise * added > 0.7 for noise in (0, 0.13))
    meant = truth > 0.7
    return [np.c_[2 * (x & meant).sum(1), x.sum(1) + meant.sum(1)] for x in said]


def _of_outputs(
    measure: Callable[[list[OutputRows]], Estimate], width: int, tails: float
) -> Simulated:
    """The noise of each sample has a size of its own, from a log-normal of width ``tails``."""

    def draw(random: np.random.Generator, n: int) -> Estimate:
        outputs, noise = random.normal(size=(2, n, 1, width))
        noise *= 0.1 * random.lognormal(0, tails, (n, 1, 1))
        return measure([OutputRows(outputs, outputs + noise, np.ones((n, 1), bool))])

    return Simulated(
        draw, cache(lambda: draw(np.random.default_rng(1), _POPULATION // 4).value), 4000
    )


def _error(rows: list[OutputRows]) -> Estimate:
    return output_error(lambda: rows, View()).overall


MEASURES = {
    "AUC, half positive": _paired(TASKS["click-prediction"].main_statistic, _scores(0.5, 0.2)),
    "AUC, a fifth positive": _paired(TASKS["click-prediction"].main_statistic, _scores(0.2, 0.2)),
    "Spearman": _paired(TASKS["regression"].main_statistic, _scores(None, 0.17)),
    "Multi-label F1": _paired(TASKS["multi-label"].main_statistic, _label_counts),
    "Rise in the error": _paired(TASKS["regression"].label_error, _scores(None, 0.36), -1),
    "Output error, one number": _of_outputs(_error, 1, 0),
    "Output error, 16 numbers, long tail": _of_outputs(_error, 16, 0.5),
    "KL, 16 classes, long tail": _of_outputs(divergence, 16, 0.5),
}


def wrong_shares(name: str, n: int, trials: int | None = None) -> tuple[float, float]:
    """Those of ``pass`` and ``fail``, for a goal that equals the true value."""
    case, random = MEASURES[name], np.random.default_rng(0)
    draws = (case.draw(random, n) for _ in range(trials or case.trials))
    verdicts = Counter(judge("max", case.truth(), name, x, Quantity("")).verdict for x in draws)
    return verdicts["pass"] / verdicts.total(), verdicts["fail"] / verdicts.total()


def _cells(results: Iterable[tuple[float, float]]) -> list[str]:
    return [f"{passes * 100:.1f} / {fails * 100:.1f}" for passes, fails in results]


def main(names: list[str]) -> None:
    rows = []
    for kind, share in () if names else _FLIPS:
        results = (false_verdicts(n, share, _BUDGET, kind, _TRIALS[kind]) for n in _SIZES)
        rows.append(["Top-1" if kind == "rate" else "F1", f"{share:.0%}", *_cells(results)])
    print(markdown.table(Table(["Metric", "Disagreement", *(f"{n:,}" for n in _SIZES)], rows)))
    with Pool() as pool:
        rows = [
            [name, *_cells(pool.starmap(wrong_shares, [(name, n) for n in _SMALL_SIZES]))]
            for name in names or MEASURES
        ]
    print("", markdown.table(Table(["Measure", *map(str, _SMALL_SIZES)], rows)), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
