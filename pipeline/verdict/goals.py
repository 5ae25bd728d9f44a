"""Judging one goal: ``pass`` or ``fail`` only when the whole interval is on one side of it."""

from dataclasses import dataclass
from typing import Literal

from pipeline.evaluate.intervals import FEWEST_FOR_MEDIAN, Estimate, samples_needed
from pipeline.report.model import WORST_FIRST, Goal, Verdict, is_missed, limit_sign
from pipeline.tasks.metrics import Metric


@dataclass(frozen=True)
class Quantity:
    unit: str
    factor: float = 1
    """The factor that turns the measured value into the recipe's unit."""
    counts: Literal["samples", "runs"] | None = "samples"
    has_flips: bool = False
    style: str = ".2f"


POINTS = Quantity(" points", 100, has_flips=True)
SMOOTH_POINTS = Quantity(" points", 100)
SHARE = Quantity("%", 100, has_flips=True)
COSINE = Quantity("%", 100)
RATIO = Quantity("×", counts="runs")
MILLISECONDS = Quantity(" ms", counts="runs")
SLOWDOWN = Quantity("%", 100, counts="runs")
MEGABYTES = Quantity(" MB", counts=None)
GROWTH = Quantity("%", 100, counts=None)


def drop_title_and_unit(metric: Metric, has_flips: bool) -> tuple[str, Quantity]:
    """Return what ``max_drop`` is called for this metric, and its unit."""
    points = POINTS if has_flips else SMOOTH_POINTS
    return metric.loss_title, COSINE if metric.is_relative else points


def judge(
    name: str,
    wanted: float,
    title: str,
    measured: Estimate,
    quantity: Quantity,
    where: str | None = None,
    doubt: str | None = None,
    may_be_useless: bool = False,
) -> Goal:
    """Judge a measured value against the goal ``name``, which starts with ``max`` or ``min``.

    ``doubt`` is a reason why the goal cannot pass, and ``may_be_useless`` says that this reason is
    a fault of the models or the labels.
    """
    limit, sign = wanted / quantity.factor, limit_sign(name)
    best, value, worst = sorted(
        sign * (x - limit) for x in (measured.low, measured.value, measured.high)
    )
    is_too_few = quantity.counts == "runs" and measured.n < FEWEST_FOR_MEDIAN
    opening = f"{title}{f' ({where})' if where else ''}: {describe(measured, quantity)}"
    unit = quantity.unit.replace("points", "point") if wanted == 1 else quantity.unit
    goal, needed = f"the goal of {wanted:g}{unit}", None
    verdict: Verdict = "inconclusive"
    if best > 0 and not is_too_few:
        verdict, summary = "fail", f"{opening}, {'beyond' if sign > 0 else 'below'} {goal}."
    elif doubt and value <= 0:
        summary = f"{opening}, but {doubt}"
    elif worst <= 0 and not is_too_few:
        verdict, summary = "pass", f"{opening}, {'within' if sign > 0 else 'above'} {goal}."
    else:
        needed = samples_needed(measured, limit, quantity.has_flips)
        needed = max(needed or 0, 2 * FEWEST_FOR_MEDIAN) if is_too_few else needed
        summary = f"{opening}. " + (
            f"That misses {goal}, though chance could explain it. Do not ship this model without "
            f"measuring more {quantity.counts}"
            if value > 0
            else f"That meets {goal}, but more {quantity.counts} are needed to be sure"
        )
        summary += f": about {needed:,} in all." if needed else ", and very many, as it is so near."
    return Goal(
        name=name,
        limit=limit,
        measured=measured,
        verdict=verdict,
        summary=summary,
        samples_needed=needed,
        where=where,
        doubt=doubt,
        proves_nothing=may_be_useless,
    )


def describe(estimate: Estimate, quantity: Quantity) -> str:
    value, low, high = (
        f"{x * quantity.factor:z{quantity.style}}"
        for x in (estimate.value, estimate.low, estimate.high)
    )
    if quantity.counts is None:
        return f"{value}{quantity.unit}"
    return f"{value}{quantity.unit} (95% interval {low} to {high}, {estimate.n} {quantity.counts})"


def complement(share: Estimate) -> Estimate:
    return Estimate(value=1 - share.value, low=1 - share.high, high=1 - share.low, n=share.n)


def summarize(goals: list[Goal]) -> str:
    """Join the goals' summaries, the worst first. Passed goals on time and size are left out."""
    ordered = sorted(goals, key=lambda goal: WORST_FIRST.index(goal.verdict))
    quiet = {"min_speedup", "max_latency_ms", "max_size_mb", "max_slowdown", "max_growth"}
    said = (g.summary for g in ordered if g.verdict != "pass" or g.name not in quiet)
    return " ".join(dict.fromkeys(said))


def unjudged(name: str, limit: float, summary: str, where: str | None = None) -> Goal:
    return Goal(
        name=name, limit=limit, measured=None, verdict="inconclusive", summary=summary, where=where
    )


def failed(goal: Goal, summary: str) -> Goal:
    """Fail a goal for a reason that outweighs whatever was measured."""
    outweighed = {"samples_needed": None, "is_kl": False}
    return goal.model_copy(update={"verdict": "fail", "summary": summary, **outweighed})


def badness(goal: Goal) -> tuple[int, bool]:
    """Return a key that sorts the worst goal last.

    An undecided goal is worse if its value misses.
    """
    return -WORST_FIRST.index(goal.verdict), is_missed(goal)
