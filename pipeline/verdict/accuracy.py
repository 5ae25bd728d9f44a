"""A run's goals on accuracy."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.metrics import ModelComparison
from pipeline.evaluate.output_fidelity import OutputFidelity
from pipeline.recipe.goals import Goals
from pipeline.report.model import Goal, JudgedOutput
from pipeline.tasks import TASKS
from pipeline.tasks.base import Task
from pipeline.tasks.metrics import find_metric
from pipeline.tasks.scores import Scores
from pipeline.verdict import goals as judging
from pipeline.verdict.goals import badness, complement, failed, is_missed, judge, unjudged
from pipeline.verdict.outputs import judge_output, too_few
from pipeline_runtime.signature import Signature

_PROVES_NOTHING = "that proves nothing"
_NO_PREDICTIONS = "cannot be judged: this model predicts no class or answer."
_ONLY_HOOKS = "this task has no metric of its own. Bound a metric hook in goals.limits"
_ONE_ANSWER = f"{_PROVES_NOTHING}: fp32 gives every sample the same answer."


@dataclass(frozen=True)
class Basis:
    """What a verdict rests on, besides the outputs."""

    signature: Signature
    is_trained: bool
    uses_labels: bool
    is_real: bool
    """Whether the evaluation data can pass or fail a model."""
    why_unmeasured: str
    """If the task's metric turns out not to be."""
    label_advice: str


def judge_accuracy(
    comparison: ModelComparison, goals: Goals, basis: Basis
) -> tuple[list[Goal], list[JudgedOutput]]:
    """Return the goals that the verdict rests on, and how each output fared."""
    judged = list(_task_goals(comparison, goals, basis))
    if count := comparison.broken_samples:
        summary = f"The final model gives NaN or infinity on {count} samples."
        judged = [failed(goal, summary) for goal in judged]
    outputs = judge_outputs(comparison, goals)
    if not basis.is_real:
        outputs = [
            x if x.broken else x.model_copy(update={"goal": _only_shown(x.goal)}) for x in outputs
        ]
    measured = [badness(goal) for goal in judged if goal.measured]
    for output in outputs:
        # The task's goals speak for the outputs that they are made from, unless those fare worse.
        is_said = (
            output.name in comparison.scored and measured and badness(output.goal) <= max(measured)
        )
        # A detector's boxes and scores give the same goal, which is listed once.
        listed = {(goal.summary, badness(goal)) for goal in judged}
        is_repeated = (output.goal.summary, badness(output.goal)) in listed
        if not is_repeated and (not is_said or goals.max_output_error is not None):
            judged.append(output.goal)
    return judged, outputs


def judge_outputs(comparison: ModelComparison, goals: Goals) -> list[JudgedOutput]:
    doubt = too_few(comparison.final["cosine"].n)
    if not comparison.drop and all(output.is_constant for output in comparison.outputs[:1]):
        doubt = _ONE_ANSWER
    drops = dict.fromkeys(comparison.scored, comparison.drop)
    return [
        JudgedOutput(
            **vars(x), goal=judge_output(x, goals, drops.get(x.name), doubt=doubt or _doubt_of(x))
        )
        for x in comparison.outputs
    ]


def _doubt_of(output: OutputFidelity) -> str | None:
    """Say why the samples show too little of an output, which may be empty on most of them."""
    if output.lacks_pairs:
        return "it relates the samples of a batch, and no batch had two. Set data.batch_size."
    measured = output.error.overall if output.error else output.agreement
    return too_few(measured.n) if measured and not output.detections else None


def _task_goals(comparison: ModelComparison, goals: Goals, basis: Basis) -> Iterator[Goal]:
    if comparison.drop:
        yield judge_drop(comparison, goals, basis.signature)
    else:
        for name in fidelity_goals(comparison, goals, basis.signature, basis.is_trained):
            goal = _judge_fidelity(comparison, goals, name)
            yield goal if basis.is_real else _only_shown(goal)
        yield from _if_they_are_scores(comparison, goals, basis)
        doubt = basis.uses_labels and comparison.scores[0].doubt
        if basis.is_real and (doubt or goals.is_set("max_drop")):
            reason = doubt or f"{basis.why_unmeasured}{basis.label_advice}"
            reason = _ONLY_HOOKS if comparison.reference else reason
            yield unjudged(
                "max_drop", goals.max_drop / 100, f"goals.max_drop cannot be judged: {reason}."
            )
    if "neighbours" in comparison.final:
        goal = _judge_fidelity(comparison, goals, "neighbours")
        yield goal if basis.is_real else _only_shown(goal)
    if goals.max_disagreement is not None and basis.is_real:
        yield judge_disagreement(comparison.final.get("agreement"), goals.max_disagreement)


def _if_they_are_scores(comparison: ModelComparison, goals: Goals, basis: Basis) -> Iterator[Goal]:
    """Leave the model undecided if an output of unknown role often has another largest value.

    Such an output may hold class scores, and then the model's answers have changed.
    """
    is_open = "agreement" in comparison.final and not comparison.picks_classes
    if is_open and basis.is_trained and basis.is_real and not goals.is_set("min_agreement"):
        goal, output = _judge_fidelity(comparison, goals, "agreement"), comparison.outputs[0]
        if output.role == "unknown" and goal.measured and is_missed(goal):
            summary = (
                f"The largest of output {output.name!r} is another on "
                f"{1 - goal.measured.value:.1%} of the samples. If that does not matter, state its "
                "role in the recipe's outputs."
            )
            yield goal.model_copy(update={"verdict": "inconclusive", "summary": summary})


def _only_shown(goal: Goal) -> Goal:
    """Make a goal inconclusive, since stand-in data can neither pass nor fail a model."""
    summary = re.sub(r"(\)|%)[,.] .*", r"\1.", goal.summary)
    return goal.model_copy(
        update={"verdict": "inconclusive", "summary": summary, "samples_needed": None}
    )


def why_unmeasured(comparison: ModelComparison, basis: Basis) -> Iterator[str]:
    if not (comparison.reference or comparison.broken_samples or comparison.scores[0].doubt):
        metric = TASKS[basis.signature.task].main_metric.title
        yield f"{metric} was not measured: {basis.why_unmeasured}."


def unused_goals(comparison: ModelComparison, goals: Goals, has_baseline: bool) -> Iterator[str]:
    """Yield a warning for each goal that the recipe sets and that does not apply to this run."""
    for name, instead in (("min_agreement", "max_disagreement"), ("min_cosine", "limits")):
        is_used = name == "min_agreement" and any(x.detections for x in comparison.outputs)
        if comparison.drop and goals.is_set(name) and not is_used:
            yield (
                f"goals.{name} applies only to data without labels. To judge "
                f"{name.removeprefix('min_')} on this data, set goals.{instead}."
            )
    if goals.is_set("min_neighbours") and "neighbours" not in comparison.final:
        yield "goals.min_neighbours applies only to models that embed images."
    for name in ("max_slowdown", "max_growth"):
        if getattr(goals, name) is not None and not has_baseline:
            yield f"goals.{name} is judged only against a baseline, and this run has none."


def judge_drop(comparison: ModelComparison, goals: Goals, model: Signature) -> Goal:
    assert comparison.drop is not None
    metric = TASKS[model.task].main_metric
    statistic = comparison.scores[0].statistics.get(metric.name)
    has_flips = not (statistic and statistic.kind == "smooth")
    title, unit = judging.drop_title_and_unit(metric, has_flips)
    reason = _why_it_proves_nothing(comparison, TASKS[model.task])
    doubt = f"{_PROVES_NOTHING}: {reason}" if reason else None
    doubt = doubt or (None if unit.has_flips else too_few(comparison.drop.n))
    return judge(
        "max_drop",
        goals.max_drop,
        title,
        comparison.drop,
        unit,
        doubt=doubt,
        may_be_useless=bool(reason),
    )


def _why_it_proves_nothing(comparison: ModelComparison, task: Task) -> str | None:
    metric, scores = task.main_metric, comparison.scores[0]
    fp32 = comparison.reference[metric.name]
    if doubt := scores.doubt or task.doubt_of_labels(scores, fp32.value, fp32.high):
        return f"{doubt}."
    final = comparison.final.get(metric.name, fp32)
    for who, value, bound in (
        ("fp32 itself", fp32.value, fp32.low),
        ("the final model", final.value, final.value),
    ):
        if metric.higher_is_better and bound <= max(scores.chance, 1 / fp32.n):
            return (
                f"at {value:.1%}, {who} may be no better than guessing: always giving the same "
                f"answer scores {scores.chance:.1%}. Check the labels, the preprocessing and the "
                "weights."
            )
    return None


def fidelity_goals(
    comparison: ModelComparison, goals: Goals, model: Signature, is_trained: bool
) -> list[str]:
    """Return the metrics that stand in for accuracy when there are no labels."""
    # Random weights give near ties, whose flips say nothing about the passes.
    by_default = {
        "agreement": is_trained and comparison.picks_classes and "agreement" in comparison.final,
        "cosine": TASKS[model.task].role == "embedding",
    }
    return [name for name, applies in by_default.items() if applies or goals.is_set(f"min_{name}")]


def _judge_fidelity(comparison: ModelComparison, goals: Goals, name: str) -> Goal:
    """Judge the goal on ``agreement``, ``cosine`` or ``neighbours``, whichever is named."""
    measured, wanted = comparison.final.get(name), getattr(goals, f"min_{name}")
    if measured is None:
        return unjudged(f"min_{name}", wanted / 100, f"goals.min_{name} {_NO_PREDICTIONS}")
    unit, doubt = judging.COSINE, too_few(measured.n)
    if name == "agreement":
        unit, doubt = judging.SHARE, _ONE_ANSWER if _has_one_answer(comparison.scores[0]) else None
    return judge(f"min_{name}", wanted, find_metric(name).title, measured, unit, doubt=doubt)


def _has_one_answer(scores: Scores) -> bool:
    answers = [case.prediction for case in scores.cases]
    # A language model answers at each token, and not for a whole text. NaN marks padding.
    if all(answer is None for answer in answers) and (each := scores.predictions) is not None:
        answers = each[each == each].tolist()
    return len(set(map(str, answers))) == 1


def judge_disagreement(agreement: Estimate | None, wanted: float) -> Goal:
    if agreement is None:
        return unjudged(
            "max_disagreement", wanted / 100, f"goals.max_disagreement {_NO_PREDICTIONS}"
        )
    title = "Changed predictions"
    return judge("max_disagreement", wanted, title, complement(agreement), judging.SHARE)
