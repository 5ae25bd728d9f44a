"""All that a run knows before its first pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pipeline.core.cache import Cache
from pipeline.core.progress import say
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.reference import matches_the_cpu
from pipeline.evaluate.runners import runner_of
from pipeline.passes.base import Context, to_train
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

    @cached_property
    def on_gpu(self) -> Settings | None:
        """The settings under which a GPU of this run computes fp32 as the CPU does, if one does.

        A model of several calls stays on the CPU, which is as fast at one token after another.
        """
        targets = (build.target for build in self.builds if build.is_present)
        target = next((x for x in targets if x.exact_options is not None), None)
        if not (target and runner_of(self.inputs.signature).takes_one_call):
            return None
        exact = Settings.suiting(target.name, self.threads).with_options(target.exact_options or {})
        (export,) = apply_passes(self.hooks.passes[:1], self.context)
        if matches_the_cpu(export, self.scorer, exact, self.cache):
            return exact
        say(f"fp32 on {target.name} differs from the CPU's, so it runs on the CPU", style="dim")
        return None

    def with_training(self, size: int) -> "Job":
        """Return the job of a recipe whose passes ask for this many samples to train on."""
        if size <= to_train(self.hooks.passes):
            return self
        return replace(self, inputs=self.inputs.with_training(size))

    def calibrates_on(self, build: Build) -> Settings | None:
        """Return where a build's passes run their samples, unless that is the CPU."""
        return self.on_gpu if self.on_gpu and self.on_gpu.target is build.target else None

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
