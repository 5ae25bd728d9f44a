"""A comparison's goals on time and size, and what it warns of."""

from collections.abc import Iterator
from math import exp, log

import numpy as np

from pipeline.evaluate.intervals import FEWEST_FOR_MEDIAN, Estimate, difference, mean, median
from pipeline.evaluate.latency import Latency, Timing
from pipeline.recipe.goals import Goals
from pipeline.report.model import Goal
from pipeline.verdict import goals as judging
from pipeline.verdict.baseline.pairing import Pairing
from pipeline.verdict.goals import judge

_NOTABLE = 0.25


def judge_cost(pairing: Pairing, goals: Goals) -> Iterator[Goal]:
    if (wanted := goals.max_slowdown) is not None:
        for where, slowdown in _slowdowns(pairing):
            yield judge("max_slowdown", wanted, "Slowdown", slowdown, judging.SLOWDOWN, where)
    if (wanted := goals.max_growth) is not None:
        yield judge("max_growth", wanted, "Growth in size", _growth(pairing), judging.GROWTH)


def cost_warnings(pairing: Pairing, goals: Goals) -> Iterator[str]:
    slowdowns = list(_slowdowns(pairing))
    if not _has_same_hardware(pairing):
        yield "Latency is not judged: the runs were timed on different hardware or thread counts."
    elif not slowdowns:
        yield "Latency is not judged: the runs timed no provider and batch size in common."
    for where, slowdown in slowdowns if goals.max_slowdown is None else ():
        if slowdown.low > _NOTABLE:
            yield (
                f"The new model takes {slowdown.value:.0%} longer ({where}). "
                "Set goals.max_slowdown to judge that."
            )
    if goals.max_growth is None and (growth := _growth(pairing).value) > _NOTABLE:
        yield f"The new model is {growth:.0%} larger. Set goals.max_growth to judge that."


def _has_same_hardware(pairing: Pairing) -> bool:
    old, new = (r.environment.model_dump(exclude={"versions"}) for r in (pairing.old, pairing.new))
    return old == new


def _growth(pairing: Pairing) -> Estimate:
    return Estimate.exact(pairing.new.stages[-1].size_bytes / pairing.old.stages[-1].size_bytes - 1)


def _slowdowns(pairing: Pairing) -> Iterator[tuple[str, Estimate]]:
    old, new = pairing.old, pairing.new
    earlier = {t.where: t for t in old.stages[-1].latency}
    is_alike = len({report.environment.versions.get("onnxruntime") for report in (old, new)}) == 1
    # Other inputs would slow fp32 down as well.
    is_alike &= not pairing.preprocessed_differently
    # A machine's speed drifts between runs. Each run also timed fp32, which cancels that.
    same_fp32 = is_alike and old.stages[0].size_bytes == new.stages[0].size_bytes
    for after in new.stages[-1].latency if _has_same_hardware(pairing) else ():
        if not (before := earlier.get(after.where)):
            continue
        # Settling can halve a time, and so would hide a slowdown from a run that had none.
        was, now = (x if before.cold and after.cold else x.cold or x for x in (before, after))
        if pairing.has_same_model and is_alike:
            ratio = Estimate.exact(0, max(after.runs, FEWEST_FOR_MEDIAN))
        elif same_fp32 and was.speedup and now.speedup:
            ratio = _excess(was.speedup, now.speedup)
        else:
            ratio = _excess(_time(now), _time(was))
        yield after.where, ratio


def _time(timing: Latency | Timing) -> Estimate:
    return (mean if timing.mean_ms else median)(np.array(timing.times_ms or [timing.p50_ms]))


def _excess(first: Estimate, second: Estimate) -> Estimate:
    """Estimate ``first / second - 1``."""
    logs = (
        Estimate(value=log(x.value), low=log(x.low), high=log(x.high), n=x.n)
        for x in (first, second)
    )
    gap = difference(*logs)
    return Estimate(value=exp(gap.value) - 1, low=exp(gap.low) - 1, high=exp(gap.high) - 1, n=gap.n)
