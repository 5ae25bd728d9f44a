"""Adding the goal on long texts to those of a model that generates."""

from pipeline.evaluate.generation_lengths import compare_lengths
from pipeline.report.model import Goal, JudgedOutput
from pipeline.runner.measuring import Measurement
from pipeline.verdict.goals import badness
from pipeline.verdict.lengths import judge_lengths


def with_lengths(
    measured: Measurement, goals: list[Goal], outputs: list[JudgedOutput]
) -> tuple[list[Goal], list[JudgedOutput]]:
    """Return the goals with that one, and the outputs with it where it is their worst."""
    job, artifacts = measured.job, measured.artifacts
    # Stand-in data can neither pass nor fail a model.
    if not (job.scorer.model.generation and job.inputs.is_real):
        return goals, outputs
    settings = measured.build.stand_in(measured.execution.settings)
    places = compare_lengths(job.scorer, artifacts[0], artifacts[-1], settings, job.cache)
    (logits,) = outputs
    goal = judge_lengths(places, logits, job.recipe.goals)
    return [*goals, goal], [logits.model_copy(update={"goal": max(logits.goal, goal, key=badness)})]
