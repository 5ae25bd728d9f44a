"""Reading a stored ``report.json``, which may have been edited or mistaken for another file."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from pipeline.core.cache import read_json
from pipeline.core.options import Count, Positive
from pipeline.evaluate.latency import Latency, Timing
from pipeline.evaluate.samples import StoredSamples
from pipeline.recipe.load import stored_recipe
from pipeline.report.model import Report, Stage
from pipeline.tasks import TASKS
from pipeline.tasks.base import Task
from pipeline.tasks.scores import evidence_row
from pipeline_runtime.errors import PipelineError, listing

_SKETCH = evidence_row(8)


def load_report(path: Path) -> Report:
    """Read a report from an output folder, or from its report.json under any name."""
    file = _find(path)
    try:
        content = read_json(file)
    except OSError as error:
        raise PipelineError(f"cannot read the report {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise PipelineError(f"{file} is not a run's report.json: {error}") from None
    keys = content if isinstance(content, dict) else {}
    if type(version := keys.get("schema_version")) is int and version > 1:
        raise PipelineError(f"{file} was written by a newer release. Upgrade to read it.")
    if "old" in keys and "new" in keys:
        raise PipelineError(f"{file} is a comparison. Name a run's output folder or report.json.")
    try:
        report = _checked(content, Report, strict=False)
        _check_comparable(report)
    except PipelineError as error:
        raise PipelineError(f"{file} is not a run's report: {error}") from None
    return report


def _find(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in ("report.json", "comparison.json"):
        if (path / name).exists():
            return path / name
    if runs := sorted(file.parent.name for file in path.glob("*/report.json")):
        raise PipelineError(f"{path} holds no report.json. Name a run in it: {listing(runs)}")
    return path / "report.json"


def _check_comparable(report: Report, *path: str) -> None:
    """Check the values that a comparison computes with, whose types vary by task."""
    stored_recipe(report.recipe, {}, ".".join([*path, "recipe"]))
    _checked(report.stages, Annotated[list[Any], Field(min_length=1)], *path, "stages")
    _check_stage(report.stages[-1], *path, "stages", len(report.stages) - 1)
    # A script's task is known only while the script runs.
    if not report.task_metrics:
        TASKS.find(report.task, ".".join([*path, "task"]))
    if report.samples and report.task in TASKS:
        _check_samples(report.samples, TASKS[report.task], *path, "samples")
    for provider, other in report.other_providers.items():
        _check_comparable(other, *path, "other_providers", provider)


def _check_stage(stage: Stage, *path: object) -> None:
    _checked(stage.size_bytes, Count, *path, "size_bytes")
    for name, metric in stage.metrics.items():
        _checked(vars(metric), dict[str, FiniteFloat], *path, "metrics", name)
        _checked(metric.n, Count, *path, "metrics", name, "n")
    for index, timing in enumerate(stage.latency):
        _check_timing(timing, *path, "latency", index)
        if timing.cold:
            _check_timing(timing.cold, *path, "latency", index, "cold")
        if worst := timing.worst_case:
            _check_timing(worst, *path, "latency", index, "worst_case")
            _checked(len(worst.times_ms), Count, *path, "latency", index, "worst_case", "times_ms")


def _check_timing(timing: Latency | Timing, *path: object) -> None:
    _checked(timing.p50_ms, Positive, *path, "p50_ms")
    _checked(timing.times_ms, list[Positive], *path, "times_ms")
    if timing.speedup:
        _checked(vars(timing.speedup), dict[str, Positive], *path, "speedup")


def _check_samples(samples: StoredSamples, task: Task, *path: object) -> None:
    prediction, label, evidence = task.stored_types
    columns = {"labels": (samples.labels, label), "sketches": (samples.sketches or [], _SKETCH)}
    for side, results in {"reference": samples.reference, "final": samples.final}.items():
        columns[f"{side}.predictions"] = results.predictions, prediction
        columns[f"{side}.evidence"] = results.evidence, evidence
    for name, (values, kind) in columns.items():
        _checked(values, list[kind | None], *path, name)  # type: ignore[valid-type]


def _checked(value: Any, kind: Any, *path: object, strict: bool = True) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value, strict=strict)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, (*path, *problem["loc"])))
        raise PipelineError(f"{place}: {problem['msg']}".removeprefix(": ")) from None
