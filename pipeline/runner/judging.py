"""Which goals apply to a run's accuracy."""

from collections.abc import Iterator

from pipeline.evaluate.metrics import Comparison
from pipeline.recipe.goals import Goals
from pipeline.recipe.schema import Recipe
from pipeline.report.figures import metric_title
from pipeline.report.model import Goal
from pipeline.runner.inputs import Inputs
from pipeline.tasks import TASKS
from pipeline.verdict.accuracy import (
    fidelity_goals,
    judge_disagreement,
    judge_drop,
    judge_fidelity,
)


def judge_accuracy(comparison: Comparison, goals: Goals, inputs: Inputs) -> list[Goal]:
    if comparison.drop:
        judged = [judge_drop(comparison, goals, inputs.signature)]
    else:
        names = fidelity_goals(comparison, inputs.signature, inputs.model.trained)
        judged = [judge_fidelity(comparison, goals, n, inputs.is_real) for n in names]
    if goals.max_disagreement is not None and inputs.is_real:
        judged.append(judge_disagreement(comparison.final.get("agreement"), goals.max_disagreement))
    if count := comparison.broken_samples:
        summary = f"The final model gives NaN or infinity on {count} samples."
        failure = {"verdict": "fail", "summary": summary, "samples_needed": None}
        return [goal.model_copy(update=failure) for goal in judged]
    return judged


def why_unmeasured(comparison: Comparison, recipe: Recipe, inputs: Inputs) -> Iterator[str]:
    if not comparison.drop and not comparison.broken_samples:
        metric = metric_title(TASKS[inputs.signature.task].main_metric)
        yield f"{metric} was not measured: {inputs.why_unmeasured}."
        if recipe.metrics:
            yield "Metric hooks need labels too."


def unused_goals(comparison: Comparison, goals: Goals) -> Iterator[str]:
    if comparison.drop and goals.min_agreement != Goals().min_agreement:
        yield (
            "goals.min_agreement applies only to data without labels. To judge agreement on this "
            "data, set goals.max_disagreement."
        )
