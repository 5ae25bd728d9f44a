"""From one target's measurements and goals to its report and its files."""

import filecmp
from collections.abc import Iterator

from pipeline.data.preprocessing.prepare import Prepared
from pipeline.data.ranges import value_ranges
from pipeline.evaluate.machine import environment
from pipeline.models.tokenizer_files import with_portable_tokenizer
from pipeline.recipe.load import shipped, shipped_scripts
from pipeline.recipe.schema import Recipe
from pipeline.report.differences import find_differences, outcomes
from pipeline.report.folder import PREVIEWS_FILE, REPORT_FILES, TUNED_FILE, Output
from pipeline.report.interface import interface_of
from pipeline.report.libraries import Libraries
from pipeline.report.manifest import Serving
from pipeline.report.model import Diagnosis, Goal, JudgedOutput, Report, Stage, worst
from pipeline.report.runners import LIBRARIES
from pipeline.report.usage import without_processors
from pipeline.runner.builds import Build
from pipeline.runner.measuring import Measurement
from pipeline.runner.provenance import provenance
from pipeline.runner.records import make_previews, named_samples
from pipeline.runner.tuning import Tuned
from pipeline.verdict.accuracy import unused_goals, why_unmeasured
from pipeline.verdict.goals import summarize
from pipeline.verdict.warnings import provider_warnings, result_warnings
from pipeline_runtime.manifest import MANIFEST_FILE
from pipeline_runtime.signature import Signature


def write_up(
    measured: Measurement,
    tuned: Tuned,
    diagnosis: Diagnosis,
    stages: list[Stage],
    goals: list[Goal],
    outputs: list[JudgedOutput],
) -> Report:
    job, comparison, last = measured.job, measured.comparison, measured.artifacts[-1]
    recipe, inputs, task = _own_recipe(job.recipe, measured.build), job.inputs, job.scorer.task
    samples = named_samples(comparison, job.scorer, measured.outputs, inputs)
    pairs = zip(outcomes(samples, samples.reference), outcomes(samples, samples.final), strict=True)
    batch = measured.batches_to_time(inputs.signature.fixed_batch or 1)[0]
    files = inputs.model.output_files(job.cache)
    summary = " ".join([*why_unmeasured(comparison, inputs.basis), summarize(goals)])
    unsaid = {f" {x.changes}." for x in outputs if x.changes and x.changes not in summary}
    runs_on = measured.build.runs_on
    data, libraries = inputs.summary(), _libraries(measured)
    lines = libraries.usage(files, batch)
    ranges = value_ranges(job.context.calibration, inputs.evaluation.data, job.cache)
    signature = _with_class_names(job.scorer.model, inputs.evaluation)
    return Report(
        task=task.name,
        task_metrics=list(task.metrics),
        verdict=worst(goal.verdict for goal in goals),
        summary=summary + "".join(unsaid),
        warnings=[
            *job.notes,
            *inputs.warnings(),
            *tuned.warnings,
            *_warnings(measured, stages[-1]),
        ],
        model=inputs.model.name,
        data=data,
        goals=goals,
        outputs=outputs,
        stages=stages,
        environment=environment(job.threads, runs_on.is_gpu, runs_on.runtime),
        recipe=recipe.model_dump(mode="json", fallback=repr),
        files=[],
        diagnosis=diagnosis,
        differences=find_differences(list(pairs), task, recipe.report.gallery),
        search=tuned.search,
        provenance=provenance(measured.artifacts, inputs, job.hooks, job.cache),
        execution=measured.execution,
        requirements=interface_of(last, job.cache).requirements,
        usage=lines if data.fits_processor else without_processors(lines),
        usage_notes=libraries.notes,
        signature=signature.model_copy(update={"ranges": ranges}),
        samples=samples,
    )


def _libraries(measured: Measurement) -> Libraries:
    job, last, execution = measured.job, measured.artifacts[-1], measured.execution
    return LIBRARIES[job.inputs.signature.runner](
        last, execution, job.inputs.signature, job.recipe, job.cache
    )


def _with_class_names(model: Signature, data: Prepared) -> Signature:
    """Give a model without class names those of the data. ImageNet's are looked up on loading."""
    if model.class_names or not data.class_names or data.label_match not in ("index", "label_map"):
        return model
    numbers = map(str, range(model.class_count or 0))
    names = tuple(data.class_names.get(number, number) for number in numbers)
    return model.model_copy(update={"class_names": names})


def _warnings(measured: Measurement, final: Stage) -> Iterator[str]:
    yield from (*measured.build.warnings, *measured.warnings)
    if measured.reference.is_pytorch:
        yield (
            "On real samples the export differs from PyTorch by "
            f"{measured.reference.export_error or 0:.2g} of the largest output, so the drop and "
            "agreement are measured from PyTorch itself."
        )
    yield from unused_goals(
        measured.comparison, measured.job.recipe.goals, bool(measured.job.baseline)
    )
    for artifact in measured.artifacts:
        yield from artifact.result.warnings(artifact.name)
    yield from (*result_warnings(final), *provider_warnings(final, measured.execution))


def _own_recipe(recipe: Recipe, build: Build) -> Recipe:
    """Return the recipe as this build's report records it."""
    unmeasured = () if build.is_present else (build.target.name,)
    own = {"providers": (build.runs_on.name,), "build_for": unmeasured, "output": str(build.folder)}
    return recipe if build.is_main else recipe.model_copy(update=own)


def output_of(measured: Measurement, report: Report, tuned: Tuned) -> Output:
    job, previews = measured.job, {}
    if job.recipe.report.gallery and report.samples:
        found = (report.differences, report.baseline and report.baseline.differences)
        shown = {flip.key for differences in found if differences for flip in differences.flips}
        outputs = map(job.scorer.read, (measured.reference.outputs, measured.outputs))
        previews = make_previews(measured.comparison, report.samples, job.inputs, shown, [*outputs])
    graphs = {file.name: file for file in measured.artifacts[-1].model_files}
    files = {**graphs, **with_portable_tokenizer(job.inputs.model.output_files(job.cache))}
    files |= _libraries(measured).files(files, job.inputs.model)
    description = job.inputs.model.description(job.inputs.signature, job.cache).beside(files)
    files |= description.files
    names = [*files, MANIFEST_FILE, *REPORT_FILES]
    names += [n for n, has in ((PREVIEWS_FILE, previews), (TUNED_FILE, tuned.recipe)) if has]
    report = report.model_copy(update={"files": names})
    is_shipped = _is_shipped(job.recipe.user_script)
    serving = Serving(
        description.spec,
        measured.batching,
        is_shipped and bool(shipped(job.recipe.user_script)),
        needs_hooks=not (report.data.fits_processor and is_shipped),
    )
    return Output(measured.build.folder, files, report, previews, tuned.recipe, serving)


def _is_shipped(script: str | None) -> bool:
    """Tell whether a script is an unchanged shipped one, whose hooks only repeat the defaults."""
    return bool(script) and any(
        filecmp.cmp(str(script), own, shallow=False) for own in shipped_scripts().values()
    )
