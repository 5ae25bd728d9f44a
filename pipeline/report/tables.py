"""The report as plain-text tables, which the terminal and Markdown both show."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.errors import listing
from pipeline.evaluate.intervals import Estimate
from pipeline.report.model import Report, Stage
from pipeline.tasks import TASKS

# Each metric's title, the factor that it is shown with, and its format.
METRICS = {
    "top1": ("Top-1", 100, ".1f"),
    "top5": ("Top-5", 100, ".1f"),
    "accuracy": ("Accuracy", 100, ".2f"),
    "exact_match": ("Exact match", 100, ".2f"),
    "f1": ("F1", 100, ".2f"),
    "spearman": ("Spearman", 1, ".4f"),
    "auc": ("AUC", 1, ".4f"),
    "log_loss": ("Log loss", 1, ".4f"),
    "agreement": ("Agreement with fp32", 100, ".1f"),
    "kl": ("KL from fp32", 1, ".2g"),
    "cosine": ("Cosine to fp32", 1, ".4f"),
    "snr_db": ("Output SNR, dB", 1, ".1f"),
}


def metric_title(name: str, with_unit: bool = False) -> str:
    title, factor, _ = METRICS.get(name, (name, 1, ""))
    return f"{title}, %" if with_unit and factor == 100 else title


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


def results(report: Report) -> Table:
    """A column for the reference and one for the final model, with 95% intervals in brackets."""
    stages = [report.stages[0], *report.stages[1:][-1:]]
    reference, final = stages[0], stages[-1]
    rows = []
    if (main := TASKS[report.task].main_metric) not in reference.metrics:
        rows.append([metric_title(main), *["not measured"] * len(stages)])
    for name in final.metrics:
        _, factor, style = METRICS.get(name, (name, 1, ".4g"))
        cells = (interval(stage.metrics.get(name), factor, style) for stage in stages)
        rows.append([metric_title(name, with_unit=True), *cells])
    rows.append(["Size, MB", *(_size(stage, reference) for stage in stages)])
    for timings in zip(*(stage.latency for stage in stages), strict=True):
        where = f"{timings[0].provider}, batch {timings[0].batch_size}"
        percentiles = (" / ".join(map(_figure, (t.p50_ms, t.p90_ms, t.p99_ms))) for t in timings)
        rows.append([f"p50 / p90 / p99, ms ({where})", *percentiles])
        rows.append([f"Samples per second ({where})", *(_figure(t.throughput) for t in timings)])
        if len(timings) > 1:
            rows.append([f"Speed-up ({where})", *(interval(t.speedup, 1, ".2f") for t in timings)])
    return Table(["", *(f"{stage.precision} ({stage.name})" for stage in stages)], rows)


def interval(estimate: Estimate | None, factor: float, style: str) -> str:
    if estimate is None:
        return ""
    value, low, high = (
        format(x * factor, style) for x in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value} [{low}, {high}]"


def _figure(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _size(stage: Stage, reference: Stage) -> str:
    size, ratio = _figure(stage.size_bytes / 1e6), reference.size_bytes / stage.size_bytes
    return f"{size} ({ratio:.2f}× smaller)" if ratio > 1.005 else size


def setting(report: Report) -> list[str]:
    """What the figures were measured on."""
    data, machine = report.data, report.environment
    parts = [f"evaluated on {data.evaluation.n} samples of {data.evaluation.split!r}"]
    if data.calibration:
        parts.insert(0, f"calibrated on {data.calibration.n} samples of {data.calibration.split!r}")
    if data.label_match != "none":
        parts.append(f"labels matched by {data.label_match}")
    runs = min(timing.runs for timing in report.stages[0].latency)
    return [
        f"Data: {data.source}; {', '.join(parts)}.",
        f"Machine: {machine.cpu}, {machine.threads} threads, "
        f"ONNX Runtime {machine.versions['onnxruntime']}; {runs} timed runs.",
        "Brackets hold 95% confidence intervals.",
    ]


def passes(report: Report) -> Table:
    rows = [[stage.name, *row] for stage in report.stages for row in _pass_rows(stage)]
    return Table(["Pass", "Step", "Result"], rows)


def _pass_rows(stage: Stage) -> Iterator[list[str]]:
    details = stage.details
    yield ["size", f"{_figure(stage.size_bytes / 1e6)} MB"]
    if "checked_shapes" in details:
        yield ["check against PyTorch", f"largest relative error {details['max_error']:.1e}"]
    for rewrite in details.get("rewrites", ()):
        said = [f"left {count} alone: {why}" for why, count in rewrite["declined"].items()]
        if rewrite["applied"]:
            error = f"largest relative error {rewrite['max_error']:.1e}"
            said.insert(0, f"applied {rewrite['applied']}, {error}")
        yield [rewrite["name"], "; ".join(said) or "nothing to do"]
    for scheme, count in Counter(x["activations"] for x in details.get("layers", ())).items():
        kind = "tables" if scheme == "table" else f"layers, {scheme.replace('_', '-')} activations"
        yield ["int8", f"{count} {kind}"]
    for reason, names in details.get("left_in_float", {}).items():
        yield ["left in float", f"{listing(names, limit=3)}: {reason}"]
