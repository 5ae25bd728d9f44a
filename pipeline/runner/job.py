"""Building the models, measuring them and writing the result."""

from pathlib import Path

from pipeline.artifact import Artifact
from pipeline.cache import Cache
from pipeline.errors import PipelineError
from pipeline.evaluate.latency import Latency, measure_latency
from pipeline.evaluate.machine import environment
from pipeline.evaluate.metrics import Comparison, compare
from pipeline.evaluate.outputs import model_outputs
from pipeline.passes.chain import apply_passes
from pipeline.recipe.hooks import Hooks
from pipeline.recipe.schema import Recipe
from pipeline.report.folder import REPORT_FILES, write_output_folder
from pipeline.report.model import Report, Stage
from pipeline.report.verdict import judge, result_warnings
from pipeline.runner.inputs import gather_inputs
from pipeline.runner.quiet import quiet_libraries
from pipeline.runtime import Session, default_threads
from pipeline.signature import Arrays, repeat_to


@quiet_libraries()
def run_job(recipe: Recipe, hooks: Hooks, source_replaced: bool) -> Report:
    cache, threads = Cache(Path(str(recipe.cache))), recipe.threads or default_threads()
    inputs = gather_inputs(recipe, hooks, source_replaced, cache)
    data, fixed_batch = inputs.evaluation.data, inputs.signature.fixed_batch
    sizes = recipe.latency.batch_sizes or (fixed_batch or 1,)
    if fixed_batch and set(sizes) != {fixed_batch}:
        raise PipelineError(f"latency.batch_sizes: the model takes only batches of {fixed_batch}")

    example = next(iter(data)).arrays
    artifacts = apply_passes(hooks.passes, inputs.context(cache))
    ends = list(dict.fromkeys([artifacts[0], artifacts[-1]]))
    outputs = [model_outputs(artifact, data, fixed_batch, threads, cache) for artifact in ends]
    comparison = compare(outputs[0], outputs[-1], inputs.labels, hooks.post_process, hooks.metrics)
    latency = _time(ends, [repeat_to(example, size) for size in sizes], recipe, threads)

    stages = _stages(artifacts, comparison, latency)
    classes = inputs.signature.class_count
    goal, summary = judge(comparison, recipe.goals.max_drop, inputs.why_unmeasured, classes)
    files = [*artifacts[-1].model_files, *inputs.model.companion_files]
    report = Report(
        verdict=goal.verdict,
        summary=summary,
        warnings=[*inputs.warnings(), *result_warnings(stages)],
        model=inputs.model.name,
        task=inputs.task,
        data=inputs.summary(),
        goals=[goal],
        stages=stages,
        environment=environment(threads),
        recipe=recipe.model_dump(mode="json", fallback=repr),
        files=[*(file.name for file in files), *REPORT_FILES],
    )
    write_output_folder(Path(str(recipe.output)), files, report)
    return report


def _time(
    artifacts: list[Artifact], batches: list[Arrays], recipe: Recipe, threads: int
) -> dict[Artifact, list[Latency]]:
    timings = []
    for provider in dict.fromkeys(recipe.providers):
        sessions = [Session(artifact.model_path, provider, threads) for artifact in artifacts]
        timings += [measure_latency(sessions, b, recipe.latency, provider) for b in batches]
    return {artifact: [row[index] for row in timings] for index, artifact in enumerate(artifacts)}


def _stages(
    artifacts: list[Artifact], comparison: Comparison, latency: dict[Artifact, list[Latency]]
) -> list[Stage]:
    metrics = {artifacts[-1]: comparison.final, artifacts[0]: comparison.reference}
    stages, is_int8 = [], False
    for artifact in artifacts:
        is_int8 = is_int8 or bool(artifact.details.get("layers"))
        stage = Stage(
            name=artifact.name,
            precision="int8" if is_int8 else "fp32",
            size_bytes=artifact.size_bytes,
            metrics=metrics.get(artifact, {}),
            latency=latency.get(artifact, []),
            details=artifact.details,
        )
        stages.append(stage)
    return stages
