"""Tuning a recipe's passes, and writing down what was found."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from pipeline.data.preprocessing.prepare import Prepared
from pipeline.passes.base import Pass, plain_passes
from pipeline.recipe.schema import Recipe
from pipeline.report.model import Search
from pipeline.runner.builds import Build
from pipeline.runner.inputs import Inputs
from pipeline.runner.job import Job
from pipeline_runtime.errors import PipelineError


@dataclass(frozen=True)
class Tuned:
    passes: Sequence[Pass]
    search: Search | None = None
    recipe: dict[str, Any] | None = None
    """A recipe that rebuilds the chosen model without tuning."""
    warnings: Sequence[str] = ()


def search_passes(job: Job, build: Build) -> Tuned:
    recipe, inputs = job.recipe, job.inputs
    if recipe.tune is None:
        return Tuned(build.passes)
    if not build.target.is_default:
        return Tuned(build.passes, warnings=["The search is for the CPU's model only."])
    if inputs.unreachable:
        return Tuned(
            build.passes, warnings=["The built-in sample cannot guide a search; none ran."]
        )
    from pipeline.tune import search
    from pipeline.tune.trials import Bench

    assert inputs.calibration is not None
    plan, size, warnings = inputs.plan, recipe.tune.samples, []
    held = inputs.calibration, inputs.evaluation

    def samples_beside(own: Inputs) -> tuple[Prepared | None, bool]:
        """Return samples that nothing else holds, and whether the model has never seen them."""
        others = [*filter(None, [own.training])]
        # No faulty row that only tuning asks for may end the run.
        with suppress(PipelineError):
            if unseen := plan.prepare_unseen(size, *held, *others):
                return unseen, True
        return plan.prepare_search(size, *held, *others), False

    data, is_unseen = samples_beside(inputs)
    if data is None:
        data = inputs.calibration
        warnings.append(
            "Calibration and evaluation left too few samples, so the search used the calibration "
            "ones, on which a model looks better than it is."
        )

    @cache
    def bench(to_train: int) -> Bench | None:
        """Return the samples for passes that ask for this many, unless too few are left."""
        try:
            if (own := job.with_training(to_train)) is job:
                return Bench(job.context, replace(job.scorer, data=data.data), is_unseen)
            spared, is_new = samples_beside(own.inputs) if own.inputs.training else (None, False)
        except PipelineError as error:
            warnings.append(f"The search could not draw samples to train on: {error}")
            return None
        return Bench(own.context, replace(job.scorer, data=spared.data), is_new) if spared else None

    batches = partial(data.samples.batches_to_time, job.batch_sizes[0])
    passes, found = search(recipe, build.passes, bench, batches, job.threads)
    if not found.meets_goals:
        warnings.append("The search found no model that meets all the goals, and kept the safest.")
    return Tuned(passes, found, _plain_recipe(recipe, passes, inputs), warnings)


def _plain_recipe(recipe: Recipe, passes: Sequence[Pass], inputs: Inputs) -> dict[str, Any]:
    left_out = {"tune", "output", "cache"}
    plain = recipe.model_dump(mode="json", exclude_defaults=True, exclude=left_out, fallback=repr)
    plain["passes"], data = plain_passes(passes), plain["data"]
    if goals := recipe.goals.model_dump(mode="json", exclude_unset=True):
        # Some are judged only where they are set, even to their default.
        plain["goals"] = goals
    if inputs.plan.evaluation.replaces_recipe_source:
        # What --data dropped or inferred has to be written out.
        for role in ("calibration", "evaluation"):
            data.setdefault(role, {})["split"] = getattr(inputs, role).split
        if not inputs.uses_dataset_hook:
            data.pop("dataset", None)
    return plain
