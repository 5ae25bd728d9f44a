"""A run's goals, and the warnings that go with its result."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pipeline.core.signature import Signature
from pipeline.evaluate.intervals import Estimate, median
from pipeline.evaluate.metrics import Comparison
from pipeline.recipe.goals import Goals
from pipeline.report.figures import metric_title
from pipeline.report.model import Goal, Stage
from pipeline.tasks import TASKS
from pipeline.tasks.task import Scores
from pipeline.verdict import goals as judging
from pipeline.verdict.goals import complement, describe, judge

PROVES_NOTHING = "that proves nothing"

_LOW_AGREEMENT = 0.9
_FEWEST_PAIRS = 20


def judge_drop(comparison: Comparison, goals: Goals, model: Signature) -> Goal:
    assert comparison.drop is not None
    task, doubt = TASKS[model.task], None
    fp32, scores = comparison.reference[task.main_metric], comparison.scores[0]
    classes = model.class_count if task.class_labels else None
    if scores.predictions is not None and classes and _looks_shuffled(scores, fp32):
        doubt = (
            f"{PROVES_NOTHING}: fp32 scores only {fp32.value:.1%}, yet gives the samples of "
            "each label one class. The labels look shuffled. Check data.label_map and the "
            "model's class names."
        )
    elif fp32.low <= 1 / (classes or fp32.n):
        doubt = (
            f"{PROVES_NOTHING}: at {fp32.value:.1%}, fp32 itself may be no better than "
            "guessing. Check the labels, the preprocessing and the weights."
        )
    measure = scores.measures.get(task.main_metric)
    unit = judging.SMOOTH_POINTS if measure and measure.kind == "smooth" else judging.POINTS
    title = f"{metric_title(task.main_metric)} drop"
    return judge("max_drop", goals.max_drop, title, comparison.drop, unit, doubt=doubt)


def _looks_shuffled(scores: Scores, accuracy: Estimate) -> bool:
    """Whether samples that share a label share a prediction far more often than they are right."""

    def pairs(items: Iterable[Any]) -> int:
        return sum(count * (count - 1) // 2 for count in Counter(items).values())

    assert scores.labelled is not None
    said, meant = (array.tolist() for array in scores.labelled)
    if pairs(meant) < _FEWEST_PAIRS:
        return False
    consistency = pairs(zip(said, meant, strict=True)) / pairs(meant)
    by_chance = pairs(said) / pairs([0] * len(said))
    return consistency > max(by_chance + 0.2, 1.5 * accuracy.high)


def fidelity_goals(comparison: Comparison, model: Signature, is_trained: bool) -> list[str]:
    """The metrics that stand in for accuracy when there are no labels."""
    # Random weights give near ties, whose flips say nothing about the passes.
    names = ["agreement"] if is_trained and "agreement" in comparison.final else []
    # Plain tensors may be quantities rather than class scores.
    return [*names, "cosine"] if not names or model.task == "tensors" else names


def judge_fidelity(comparison: Comparison, goals: Goals, name: str, is_real_data: bool) -> Goal:
    """By ``agreement`` or ``cosine``. Stand-in data can neither pass nor fail a model."""
    measured, wanted = comparison.final[name], getattr(goals, f"min_{name}")
    unit = judging.SHARE if name == "agreement" else judging.COSINE
    goal = judge(f"min_{name}", wanted, metric_title(name), measured, unit)
    if is_real_data:
        return goal
    summary = f"{metric_title(name)}: {describe(measured, unit)}."
    return goal.model_copy(
        update={"verdict": "inconclusive", "summary": summary, "samples_needed": None}
    )


def judge_disagreement(agreement: Estimate | None, wanted: float) -> Goal:
    if agreement is None:
        summary = "goals.max_disagreement cannot be judged: this model predicts no class or answer."
        return Goal(
            name="max_disagreement",
            limit=wanted / 100,
            measured=None,
            verdict="inconclusive",
            summary=summary,
        )
    title = "Changed predictions"
    return judge("max_disagreement", wanted, title, complement(agreement), judging.SHARE)


def judge_cost(final: Stage, goals: Goals) -> Iterator[Goal]:
    """Time, at every provider and batch size, and size."""
    for timing in final.latency:
        where = timing.where
        if wanted := goals.min_speedup:
            ratio = timing.speedup or Estimate.exact(1, timing.runs)
            yield judge("min_speedup", wanted, "Speed-up", ratio, judging.RATIO, where)
        if wanted := goals.max_latency_ms:
            time = median(np.array(timing.times_ms))
            yield judge("max_latency_ms", wanted, "Median time", time, judging.MILLISECONDS, where)
    if wanted := goals.max_size_mb:
        size = Estimate.exact(final.size_bytes / 1e6)
        yield judge("max_size_mb", wanted, "Size", size, judging.MEGABYTES)


def result_warnings(final: Stage) -> Iterator[str]:
    """Results that may meet the goal on paper, and that nobody would want to ship unawares."""
    if (agreement := final.metrics.get("agreement")) and agreement.high < _LOW_AGREEMENT:
        yield f"The final model agrees with fp32 on only {agreement.value:.1%} of the samples."
    for timing in final.latency:
        if timing.speedup and timing.speedup.value < 1:
            yield (
                f"The final model {'is' if timing.speedup.high < 1 else 'may be'} slower than fp32 "
                f"at batch {timing.batch_size} on {timing.provider}: {timing.speedup.value:.2f}×."
            )
