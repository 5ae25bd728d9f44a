"""Building the models, measuring them and writing the result."""

from pathlib import Path

from pipeline.artifact import Artifact
from pipeline.batching import Arrays
from pipeline.cache import Cache
from pipeline.errors import PipelineError
from pipeline.evaluate.latency import Latency, measure_latency
from pipeline.evaluate.machine import environment
from pipeline.evaluate.metrics import Comparison
from pipeline.evaluate.outputs import model_outputs
from pipeline.passes.chain import apply_passes
from pipeline.recipe.hooks import Hooks
from pipeline.recipe.schema import Recipe
from pipeline.report.folder import REPORT_FILES, write_output_folder
from pipeline.report.model import Goal, Report, Stage
from pipeline.report.tables import metric_title
from pipeline.report.verdict import judge_closeness, judge_drop, result_warnings
from pipeline.runner.inputs import Inputs, gather_inputs
from pipeline.runner.quiet import quiet_libraries
from pipeline.runtime import Session, default_threads
from pipeline.tasks import TASKS


@quiet_libraries()
def run_job(recipe: Recipe, hooks: Hooks, source_replaced: bool) -> Report:
    cache, threads = Cache(Path(str(recipe.cache))), recipe.threads or default_threads()
    inputs = gather_inputs(recipe, hooks, source_replaced, cache)
    fixed_batch = inputs.signature.fixed_batch
    sizes = recipe.latency.batch_sizes or (fixed_batch or 1,)
    if fixed_batch and set(sizes) != {fixed_batch}:
        raise PipelineError(f"latency.batch_sizes: the model takes only batches of {fixed_batch}")

    artifacts = apply_passes(hooks.passes, inputs.context(cache))
    ends, scorer = list(dict.fromkeys([artifacts[0], artifacts[-1]])), inputs.scorer(hooks)
    outputs = [model_outputs(artifact, scorer, threads, cache) for artifact in ends]
    comparison = scorer.compare(outputs[0], outputs[-1])
    batches = [inputs.evaluation.samples.batches_to_time(size) for size in sizes]
    stages = _stages(artifacts, comparison, _time(ends, batches, recipe, threads))

    goals, summary = _judge(comparison, recipe, inputs)
    files = [*artifacts[-1].model_files, *inputs.model.companion_files]
    report = Report(
        verdict=min((goal.verdict for goal in goals), key=("fail", "inconclusive", "pass").index),
        summary=summary,
        warnings=[*inputs.warnings(), *result_warnings(stages)],
        model=inputs.model.name,
        task=inputs.signature.task,
        data=inputs.summary(),
        goals=goals,
        stages=stages,
        environment=environment(threads),
        recipe=recipe.model_dump(mode="json", fallback=repr),
        files=[*(file.name for file in files), *REPORT_FILES],
    )
    write_output_folder(Path(str(recipe.output)), files, report)
    return report


def _judge(comparison: Comparison, recipe: Recipe, inputs: Inputs) -> tuple[list[Goal], str]:
    if comparison.drop:
        judged, opening = [judge_drop(comparison, recipe.goals, inputs.signature)], []
    else:
        # Random weights give near ties, whose flips say nothing about the passes.
        names = ["agreement"] if inputs.model.trained and "agreement" in comparison.final else []
        # Plain tensors may be quantities rather than class scores.
        names += ["cosine"] if not names or inputs.signature.task == "tensors" else []
        judged = [
            judge_closeness(comparison, recipe.goals, n, not inputs.unreachable) for n in names
        ]
        metric = metric_title(TASKS[inputs.signature.task].main_metric)
        opening = [f"{metric} was not measured: {inputs.why_unmeasured}."]
        opening += ["Metric hooks need labels too."] if recipe.metrics else []
    if count := comparison.broken_samples:
        failed = [goal.model_copy(update={"verdict": "fail"}) for goal, _ in judged]
        return failed, f"The final model gives NaN or infinity on {count} samples."
    return [goal for goal, _ in judged], " ".join([*opening, *(said for _, said in judged)])


def _time(
    artifacts: list[Artifact], batches: list[list[Arrays]], recipe: Recipe, threads: int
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
