"""Building and measuring each provider's model, and writing the result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.core.cache import Cache
from pipeline.core.verbosity import quiet_datasets
from pipeline.passes.chain import apply_passes
from pipeline.recipe.hooks import Hooks
from pipeline.recipe.schema import Recipe
from pipeline.report.folder import (
    PREVIEWS_FILE,
    REPORT_FILES,
    TUNED_FILE,
    Output,
    check_output_folder,
    write_output_folder,
)
from pipeline.report.model import Report
from pipeline.runner import records
from pipeline.runner.builds import Build, plan_builds
from pipeline.runner.inputs import Inputs, gather_inputs
from pipeline.runner.measuring import Measurement
from pipeline.runner.searching import Tuned, tune
from pipeline.runner.timing import batch_sizes
from pipeline.runtime.settings import default_threads
from pipeline.verdict.overall import against_baseline, side_by_side


@quiet_datasets()
def run_job(recipe: Recipe, hooks: Hooks, source_replaced: bool, baseline: Report | None) -> Report:
    builds, cache = plan_builds(recipe, hooks.passes), Cache(Path(str(recipe.cache)))
    for build in builds[1:]:
        check_output_folder(build.folder, Path(recipe.model))
    inputs = inputs_for(builds, recipe, hooks, source_replaced, cache)
    batch_sizes(recipe, inputs)
    if baseline:
        records.check_baseline(baseline, inputs)
    job = _Job(recipe, hooks, inputs, cache, baseline)
    main, *others = (job.build(build) for build in builds)
    main = replace(main, report=side_by_side(main.report, [other.report for other in others]))
    write_output_folder(main, others)
    return main.report


def inputs_for(
    builds: Sequence[Build], recipe: Recipe, hooks: Hooks, source_replaced: bool, cache: Cache
) -> Inputs:
    # Calibration data is drawn if any provider's passes need it.
    every_pass = replace(hooks, passes=[item for build in builds for item in build.passes])
    inputs = gather_inputs(recipe, every_pass, source_replaced, cache)
    # Every stage, fp32 too, is fed the shapes that fix_shapes gives.
    return replace(inputs, signature=inputs.plan.model)


@dataclass(frozen=True)
class _Job:
    recipe: Recipe
    hooks: Hooks
    inputs: Inputs
    cache: Cache
    baseline: Report | None

    def build(self, build: Build) -> Output:
        inputs, tuned = self.inputs, self._search(build)
        is_main = build.folder == Path(str(self.recipe.output))
        recipe = self.recipe if is_main else _own_recipe(self.recipe, build)
        artifacts = apply_passes(tuned.passes, inputs.context(self.cache))
        measurement = Measurement(recipe, self.hooks, inputs, self.cache, build, tuned, artifacts)
        report, comparison = measurement.report()
        if self.baseline:
            report = against_baseline(report, self.baseline, recipe.goals, is_main)
        previews = {}
        if recipe.report.gallery and report.samples:
            found = (report.differences, report.baseline and report.baseline.differences)
            shown = {flip.key for differences in found if differences for flip in differences.flips}
            previews = records.make_previews(comparison, report.samples, inputs, shown)
        files = [*artifacts[-1].model_files, *inputs.model.companion_files]
        names = [*(file.name for file in files), *REPORT_FILES]
        names += [n for n, has in ((PREVIEWS_FILE, previews), (TUNED_FILE, tuned.recipe)) if has]
        report = report.model_copy(update={"files": names})
        return Output(build.folder, files, report, previews, tuned.recipe)

    def _search(self, build: Build) -> Tuned:
        if not build.target.is_default:
            skipped = ["The search is for the CPU's model only."] if self.recipe.tune else []
            return Tuned(build.passes, warnings=[*build.warnings, *skipped])
        threads = self.recipe.threads or default_threads()
        return tune(self.recipe, self.hooks, self.inputs, self.inputs.context(self.cache), threads)


def _own_recipe(recipe: Recipe, build: Build) -> Recipe:
    """As a subfolder's report records it."""
    unmeasured = () if build.is_present else (build.target.name,)
    own = {"providers": (build.runs_on.name,), "build_for": unmeasured, "output": str(build.folder)}
    return recipe.model_copy(update=own)
