"""How often a verdict is wrong when the true drop is exactly the budget.

Run it with ``python -m benchmarks.verdicts``.
"""

from typing import Literal

import numpy as np

from pipeline.evaluate.metrics import measure_drop
from pipeline.report import markdown
from pipeline.report.tables import Table
from pipeline.tasks.scores import Statistic
from pipeline.verdict.goals import POINTS, judge

Kind = Literal["rate", "stepped"]

_SIZES = (200, 400, 600, 1000, 3000, 10_000)
_BUDGET = 0.01
_CASES: list[tuple[Kind, float]] = [
    *(("rate", share) for share in (0.01, 0.02, 0.1, 0.3)),
    *(("stepped", share) for share in (0.01, 0.1)),
]
_TRIALS = {"rate": 20_000, "stepped": 1000}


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


def main() -> None:
    rows = []
    for kind, share in _CASES:
        results = (false_verdicts(n, share, _BUDGET, kind, _TRIALS[kind]) for n in _SIZES)
        cells = [f"{passes * 100:.1f} / {fails * 100:.1f}" for passes, fails in results]
        rows.append(["Top-1" if kind == "rate" else "F1", f"{share:.0%}", *cells])
    print(markdown.table(Table(["Metric", "Disagreement", *(f"{n:,}" for n in _SIZES)], rows)))


if __name__ == "__main__":
    main()
