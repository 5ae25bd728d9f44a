"""Tuning a recipe's passes, and writing down what was found."""

from collections.abc import Sequence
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
    unseen = plan.prepare_unseen(size, inputs.calibration, inputs.evaluation)

    def samples_beside(own: Inputs) -> Prepared | None:
        others = [*filter(None, (own.calibration, own.evaluation, own.training))]
        return unseen or plan.prepare_search(size, others)

    def bench_of(own: Job, samples: Prepared) -> Bench:
        return Bench(own.context, replace(job.scorer, data=samples.data), unseen is not None)

    if (data := samples_beside(inputs)) is None:
        data = inputs.calibration
        warnings.append(
            "Calibration and evaluation left too few samples, so the search used the calibration "
            "ones, on which a model looks better than it is."
        )

    @cache
    def bench(to_train: int) -> Bench | None:
        """Return the samples for passes that ask for this many, unless too few are left."""
        if (own := job.with_training(to_train)) is job:
            return bench_of(job, data)
        spared = own.inputs.training and samples_beside(own.inputs)
        return bench_of(own, spared) if spared else None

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
