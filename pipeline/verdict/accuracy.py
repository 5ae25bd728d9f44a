"""A run's goals on accuracy."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.core.signature import Signature
from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.metrics import Comparison
from pipeline.recipe.goals import Goals
from pipeline.recipe.schema import Recipe
from pipeline.report.model import Goal
from pipeline.tasks import TASKS
from pipeline.tasks.metrics import find_metric
from pipeline.tasks.scores import Scores
from pipeline.verdict import goals as judging
from pipeline.verdict.goals import complement, describe, judge

PROVES_NOTHING = "that proves nothing"

_FEWEST_PAIRS = 20


@dataclass(frozen=True)
class Basis:
    """What a verdict rests on, besides the outputs."""

    signature: Signature
    is_trained: bool
    is_real: bool
    """Whether the evaluation data can pass or fail a model."""
    why_unmeasured: str
    """If the task's metric turns out not to be."""


def judge_accuracy(comparison: Comparison, goals: Goals, basis: Basis) -> list[Goal]:
    if comparison.drop:
        judged = [judge_drop(comparison, goals, basis.signature)]
    else:
        names = fidelity_goals(comparison, basis.signature, basis.is_trained)
        judged = [judge_fidelity(comparison, goals, n, basis.is_real) for n in names]
    if goals.max_disagreement is not None and basis.is_real:
        judged.append(judge_disagreement(comparison.final.get("agreement"), goals.max_disagreement))
    if count := comparison.broken_samples:
        summary = f"The final model gives NaN or infinity on {count} samples."
        failure = {"verdict": "fail", "summary": summary, "samples_needed": None}
        return [goal.model_copy(update=failure) for goal in judged]
    return judged


def why_unmeasured(comparison: Comparison, recipe: Recipe, basis: Basis) -> Iterator[str]:
    if not comparison.drop and not comparison.broken_samples:
        metric = TASKS[basis.signature.task].main_metric.title
        yield f"{metric} was not measured: {basis.why_unmeasured}."
        if recipe.metrics:
            yield "Metric hooks need labels too."


def unused_goals(comparison: Comparison, goals: Goals) -> Iterator[str]:
    if comparison.drop and goals.min_agreement != Goals().min_agreement:
        yield (
            "goals.min_agreement applies only to data without labels. To judge agreement on this "
            "data, set goals.max_disagreement."
        )


def judge_drop(comparison: Comparison, goals: Goals, model: Signature) -> Goal:
    assert comparison.drop is not None
    task, doubt = TASKS[model.task], None
    fp32, scores = comparison.reference[task.main_metric.name], comparison.scores[0]
    classes = model.class_count if task.class_labels else None
    if scores.predictions is not None and classes and _looks_shuffled(scores, fp32):
        doubt = (
            f"{PROVES_NOTHING}: fp32 scores only {fp32.value:.1%}, yet gives the samples of "
            "each label one class. The labels look shuffled. Check data.label_map and the "
            "model's class names."
        )
    elif task.main_metric.higher_is_better and fp32.low <= 1 / (classes or fp32.n):
        doubt = (
            f"{PROVES_NOTHING}: at {fp32.value:.1%}, fp32 itself may be no better than "
            "guessing. Check the labels, the preprocessing and the weights."
        )
    measure = scores.statistics.get(task.main_metric.name)
    unit = judging.SMOOTH_POINTS if measure and measure.kind == "smooth" else judging.POINTS
    title = f"{task.main_metric.title} drop"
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
    return [*names, "cosine"] if not names or TASKS[model.task].role == "unknown" else names


def judge_fidelity(comparison: Comparison, goals: Goals, name: str, is_real_data: bool) -> Goal:
    """By ``agreement`` or ``cosine``. Stand-in data can neither pass nor fail a model."""
    measured, wanted = comparison.final[name], getattr(goals, f"min_{name}")
    unit = judging.SHARE if name == "agreement" else judging.COSINE
    goal = judge(f"min_{name}", wanted, find_metric(name).title, measured, unit)
    if is_real_data:
        return goal
    summary = f"{find_metric(name).title}: {describe(measured, unit)}."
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
