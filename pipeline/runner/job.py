"""All that a run knows before its first pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pipeline.core.cache import Cache
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.runners import runner_of
from pipeline.passes.base import Context
from pipeline.passes.chain import apply_passes
from pipeline.recipe.hooks import Hooks
from pipeline.recipe.schema import Recipe
from pipeline.report.folder import check_output_folder
from pipeline.report.model import Report
from pipeline.runner.builds import Build, plan_builds
from pipeline.runner.inputs import Inputs, gather_inputs
from pipeline.runner.records import check_baseline
from pipeline.runner.request import Checked
from pipeline.sessions import Settings
from pipeline_runtime.sessions.settings import default_threads


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    notes: Sequence[str]
    baseline: Report | None
    hooks: Hooks
    builds: Sequence[Build]
    inputs: Inputs
    cache: Cache

    @property
    def threads(self) -> int:
        return self.recipe.threads or default_threads()

    @cached_property
    def context(self) -> Context:
        return self.inputs.context(self.cache)

    @cached_property
    def scorer(self) -> Scorer:
        (export,) = apply_passes(self.hooks.passes[:1], self.context)
        return self.inputs.scorer(self.hooks, export, self.recipe.outputs, self.cache)

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        return self.inputs.batch_sizes(self.recipe.latency)


def prepare_job(checked: Checked, hooks: Hooks) -> Job:
    """Prepare a run, and refuse now whatever would otherwise fail only after the long steps."""
    recipe, cache = checked.recipe, Cache(Path(str(checked.recipe.cache)), checked.completed)
    builds = plan_builds(recipe, hooks.passes)
    for build in builds[1:]:
        check_output_folder(build.folder, Path(recipe.model))
    # Calibration data is drawn if any target's passes need it.
    every_pass = replace(hooks, passes=[item for build in builds for item in build.passes])
    inputs = gather_inputs(recipe, every_pass, checked.source_replaced, cache, checked.live)
    inputs.batch_sizes(recipe.latency)
    for build in builds:
        runner_of(inputs.signature).require(Settings.suiting(build.runs_on.name))
    if checked.baseline:
        check_baseline(checked.baseline, inputs)
    return Job(recipe, checked.notes, checked.baseline, hooks, builds, inputs, cache)
