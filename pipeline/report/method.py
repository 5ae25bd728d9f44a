"""How a model was made and measured: the data, the machine, and what each pass did."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pipeline.core.errors import listing
from pipeline.report.figures import figure, interval
from pipeline.report.model import Report, Stage
from pipeline.report.tables import Table
from pipeline.runtime.session import Settings


def setting(report: Report) -> list[str]:
    """What the figures were measured on."""
    data, machine, run = report.data, report.environment, report.execution
    used, judged = data.calibration, data.evaluation
    parts = [f"calibrated on {used.n} samples of {used.split!r}"] if used else []
    is_divided = used and used.split == judged.split
    parts.append(
        f"evaluated on {judged.n} {'other ' if is_divided else ''}samples of {judged.split!r}"
    )
    if data.label_match != "none":
        parts.append(f"labels matched by {data.label_match}")
    runs = min((timing.runs for timing in report.stages[0].latency), default="no")
    gpus = {r.environment.gpu: None for r in report.by_provider.values() if r.environment.gpu}
    return [
        f"Data: {data.source}; {', '.join(parts)}.",
        f"Machine: {machine.cpu}, {_threads(machine.threads)}, "
        f"ONNX Runtime {machine.versions['onnxruntime']}; {runs} timed runs.",
        *(f"GPU: {gpu}. Its fp32 products may use TF32, as they do by default." for gpu in gpus),
        *(
            [f"Tuned for the final model only: {_settings(run.settings)}."]
            if run and run.trials
            else []
        ),
        "Brackets hold 95% confidence intervals. The lower KL is, and the higher cosine and SNR "
        "are, the closer a model is to fp32.",
    ]


def _threads(count: int) -> str:
    return f"{count} thread{'s' * (count != 1)}"


def _settings(settings: Settings) -> str:
    mode = "parallel" if settings.parallel else "sequential"
    return f"{_threads(settings.threads)}, optimization {settings.optimization}, {mode}"


def passes(report: Report) -> Table:
    rows = [[stage.name, *row] for stage in report.stages for row in _pass_rows(stage)]
    for trial in report.execution.trials if report.execution else ():
        gain = f"{interval(trial.speedup, 1, '.2f')} times as fast as the best before it"
        rows.append(["tune_runtime", _settings(trial.settings), gain + ": kept" * trial.kept])
    return Table(["Pass", "Step", "Result"], rows)


def _layer_kind(layer: dict[str, Any]) -> str:
    if (scheme := layer["activations"].replace("_", "-")) == "table":
        return "tables"
    computes = layer.get("computes_in", "int8")
    return f"layers, {scheme} activations" + (f", run in {computes}" if computes != "int8" else "")


def _pass_rows(stage: Stage) -> Iterator[list[str]]:
    details = stage.details
    yield ["size", f"{figure(stage.size_bytes / 1e6)} MB"]
    if "checked_shapes" in details:
        yield ["check against PyTorch", f"largest relative error {details['max_error']:.2g}"]
    for rewrite in details.get("rewrites", ()):
        said = [f"left {count} alone: {why}" for why, count in rewrite["declined"].items()]
        if rewrite["applied"]:
            error = f"largest relative error {rewrite['max_error']:.2g}"
            said.insert(0, f"applied {rewrite['applied']}, {error}")
        yield [rewrite["name"], "; ".join(said) or "nothing to do"]
    if "declined" in details:
        yield ["declined", details["declined"]]
    if "keep" in details:
        yield [f"of {details['tokens']} tokens", ", ".join(map(str, details["keep"]))]
    for kind, count in Counter(map(_layer_kind, details.get("layers", ()))).items():
        yield ["int8", f"{count} {kind}"]
    if "fp16_nodes" in details:
        yield ["fp16", f"{details['fp16_nodes']} nodes; {details['masks']} mask constants shrunk"]
    for name, shape in details.get("shapes", {}).items():
        yield [name, str(shape)]
    for reason, names in details.get("left_in_float", {}).items():
        yield ["left in float", f"{listing(names, limit=3)}: {reason}"]
