"""The goals of a comparison, and what it warns of."""

from collections.abc import Iterator
from math import exp, hypot, log

import numpy as np

from pipeline.evaluate.intervals import FEWEST_FOR_MEDIAN, Estimate, median
from pipeline.evaluate.latency import Latency
from pipeline.evaluate.metrics import as_loss
from pipeline.recipe.goals import Goals
from pipeline.report.model import Goal
from pipeline.verdict import goals as judging
from pipeline.verdict.accuracy import PROVES_NOTHING, judge_disagreement
from pipeline.verdict.baseline.pairing import Pairing
from pipeline.verdict.goals import judge

_NOTABLE = 0.25


def judge_accuracy(pairing: Pairing, goals: Goals) -> list[Goal]:
    task, limit = pairing.task, goals.max_drop / 100
    if pairing.is_identical:
        summary = "The model is the same, and so is its result on every shared sample."
        same = Estimate.exact(0, len(pairing.finals) or pairing.new.data.evaluation.n)
        return [Goal(name="max_drop", limit=limit, measured=same, verdict="pass", summary=summary)]
    doubt = None
    if pairing.old.data.fallback or pairing.new.data.fallback:
        doubt = "the built-in sample cannot pass a model."
    agreement, judged = pairing.agreement(pairing.finals), []
    if drop := pairing.drop(pairing.finals) if pairing.indices else _unpaired_drop(pairing):
        title = f"{task.main_metric.title} drop from the old run"
        unit = judging.POINTS if agreement else judging.SMOOTH_POINTS
        goal = judge("max_drop", goals.max_drop, title, drop, unit, doubt=_guessing(pairing))
        if not pairing.indices and goal.samples_needed:
            advice = "Run the baseline again to pair the samples."
            summary = f"{title}: {judging.describe(drop, unit)}, too wide to judge. {advice}"
            goal = goal.model_copy(update={"summary": summary, "samples_needed": None})
        judged.append(goal)
    else:
        if agreement:
            title, wanted = "Agreement with the old run", goals.min_agreement
            judged.append(
                judge("min_agreement", wanted, title, agreement, judging.SHARE, None, doubt)
            )
        if (not agreement or task.role == "unknown") and (cosine := pairing.cosine()):
            title, wanted = "Cosine to the old run", goals.min_cosine
            judged.append(judge("min_cosine", wanted, title, cosine, judging.COSINE, None, doubt))
    if not judged:
        summary = "The runs share no labels, predictions or outputs that could be compared."
        judged.append(
            Goal(
                name="max_drop", limit=limit, measured=None, verdict="inconclusive", summary=summary
            )
        )
    if goals.max_disagreement is not None:
        judged.append(judge_disagreement(agreement, goals.max_disagreement))
    return judged


def _guessing(pairing: Pairing) -> str | None:
    """Two useless models never differ by much."""
    own = next((goal for goal in pairing.new.goals if goal.name == "max_drop"), None)
    if own and PROVES_NOTHING in own.summary:
        return own.summary[own.summary.index(PROVES_NOTHING) :]
    return None


def _unpaired_drop(pairing: Pairing) -> Estimate | None:
    metric = pairing.task.main_metric.name
    old, new = (report.stages[-1].metrics.get(metric) for report in (pairing.old, pairing.new))
    return as_loss(_difference(old, new), pairing.task) if old and new else None


def _difference(first: Estimate, second: Estimate) -> Estimate:
    """Of two independent estimates, by Newcombe's method."""
    value = first.value - second.value
    return Estimate(
        value=value,
        low=value - hypot(first.value - first.low, second.high - second.value),
        high=value + hypot(first.high - first.value, second.value - second.low),
        n=min(first.n, second.n),
    )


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
    earlier = {(t.provider, t.batch_size): t for t in old.stages[-1].latency}
    is_alike = len({report.environment.versions.get("onnxruntime") for report in (old, new)}) == 1
    # Other inputs would slow fp32 down as well.
    is_alike &= not pairing.preprocessed_differently
    # A machine's speed drifts between runs. Each run also timed fp32, which cancels that.
    same_fp32 = is_alike and old.stages[0].size_bytes == new.stages[0].size_bytes
    for after in new.stages[-1].latency if _has_same_hardware(pairing) else ():
        if not (before := earlier.get((after.provider, after.batch_size))):
            continue
        if pairing.has_same_model and is_alike:
            ratio = Estimate.exact(0, max(after.runs, FEWEST_FOR_MEDIAN))
        elif same_fp32 and before.speedup and after.speedup:
            ratio = _excess(before.speedup, after.speedup)
        else:
            ratio = _excess(_time(after), _time(before))
        yield after.where, ratio


def _time(timing: Latency) -> Estimate:
    return median(np.array(timing.times_ms or [timing.p50_ms]))


def _excess(first: Estimate, second: Estimate) -> Estimate:
    """``first / second - 1``"""
    logs = (
        Estimate(value=log(x.value), low=log(x.low), high=log(x.high), n=x.n)
        for x in (first, second)
    )
    gap = _difference(*logs)
    return Estimate(value=exp(gap.value) - 1, low=exp(gap.low) - 1, high=exp(gap.high) - 1, n=gap.n)
