"""Tuning a recipe's passes, and writing down what was found."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pipeline.passes.base import Pass, plain_passes
from pipeline.recipe.schema import Recipe
from pipeline.report.model import Search
from pipeline.runner.builds import Build
from pipeline.runner.inputs import Inputs
from pipeline.runner.job import Job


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

    assert inputs.calibration is not None
    warnings = []
    others = [*filter(None, (inputs.calibration, inputs.evaluation, inputs.training))]
    data = inputs.plan.prepare_search(recipe.tune.samples, others)
    if data is None:
        data = inputs.calibration
        warnings.append(
            "Calibration and evaluation left too few samples, so the search used the calibration "
            "ones, on which a model looks better than it is."
        )
    scorer = replace(job.scorer, data=data.data)
    batches = partial(data.samples.batches_to_time, job.batch_sizes[0])
    passes, found = search(recipe, build.passes, job.context, scorer, batches, job.threads)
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
