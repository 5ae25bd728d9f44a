"""Judging the goal, and the warnings that go with a result."""

from collections.abc import Iterator

from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.metrics import Comparison
from pipeline.recipe.schema import Goals
from pipeline.report.model import Goal, Stage, Verdict
from pipeline.report.tables import metric_title
from pipeline.signature import Signature
from pipeline.tasks import TASKS

_LOW_AGREEMENT = 0.9


def judge_drop(comparison: Comparison, goals: Goals, model: Signature) -> tuple[Goal, str]:
    """``pass`` or ``fail`` only when the whole interval of the drop is on one side of the goal."""
    drop, limit, metric = comparison.drop, goals.max_drop / 100, TASKS[model.task].main_metric
    assert drop is not None
    change = f"{metric_title(metric)} drop: {_points(drop)}"
    goal, fp32 = f"the goal of {goals.max_drop:g}", comparison.reference[metric]
    verdict: Verdict = "inconclusive"
    if drop.low > limit:
        verdict, sentence = "fail", f"{change}, beyond {goal}."
    elif drop.value > limit:
        sentence = (
            f"{change}. That exceeds {goal}, though chance could explain it. "
            "Do not ship this model without evaluating more samples."
        )
    elif fp32.low <= _chance(model, fp32):
        sentence = (
            f"{change}, but that proves nothing: at {fp32.value:.1%}, fp32 itself may be no "
            "better than guessing. Check the labels, the preprocessing and the weights."
        )
    elif drop.high <= limit:
        verdict, sentence = "pass", f"{change}, within {goal}."
    else:
        sentence = f"{change}. That meets {goal}, but more samples are needed to be sure."
    return Goal(name="max_drop", limit=limit, measured=drop, verdict=verdict), sentence


def _chance(model: Signature, fp32: Estimate) -> float:
    classes = model.class_count if TASKS[model.task].class_labels else None
    return 1 / (classes or fp32.n)


def judge_closeness(
    comparison: Comparison, goals: Goals, name: str, is_real_data: bool
) -> tuple[Goal, str]:
    """By ``agreement`` or ``cosine``. Stand-in data can neither pass nor fail a model."""
    measured, wanted = comparison.final[name], getattr(goals, f"min_{name}")
    limit, sentence = wanted / 100, f"{metric_title(name)}: {_points(measured, '%')}"
    verdict: Verdict = "inconclusive"
    if is_real_data:
        verdict = "pass" if measured.low >= limit else "fail" if measured.high < limit else verdict
        relation = {"pass": "above", "fail": "below", "inconclusive": "too near to tell from"}
        sentence += f", {relation[verdict]} the goal of {wanted:g}"
    return Goal(name=f"min_{name}", limit=limit, measured=measured, verdict=verdict), f"{sentence}."


def _points(estimate: Estimate, unit: str = " points") -> str:
    value, low, high = (f"{x * 100:.2f}" for x in (estimate.value, estimate.low, estimate.high))
    return f"{value}{unit} (95% interval {low} to {high}, {estimate.n} samples)"


def result_warnings(stages: list[Stage]) -> Iterator[str]:
    """Results that may meet the goal on paper, and that nobody would want to ship unawares."""
    final = stages[-1]
    if (agreement := final.metrics.get("agreement")) and agreement.high < _LOW_AGREEMENT:
        yield f"The final model agrees with fp32 on only {agreement.value:.1%} of the samples."
    for stage in stages:
        if stage.name == "quantize" and not stage.details["layers"]:
            yield "No layer was quantized: the final model is still fp32."
    for timing in final.latency:
        if final.precision == "int8" and timing.provider != "cpu":
            yield (
                f"The int8 model was built for the CPU. Under {timing.provider}, ONNX Runtime runs "
                "its integer layers on the CPU or in float, so that time is not GPU int8."
            )
        if timing.speedup and timing.speedup.high < 1:
            yield (
                f"The final model is slower than fp32 at batch {timing.batch_size} on "
                f"{timing.provider}: {timing.speedup.value:.2f}×."
            )
