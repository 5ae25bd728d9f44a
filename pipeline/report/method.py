"""How a model was made and measured: the data, the machine, and what each pass did."""

from pipeline.report.model import Report
from pipeline.report.tables import Table, figure, interval
from pipeline.sessions import Settings


def setting(report: Report) -> list[str]:
    """Describe the data and the machine that the figures were measured on."""
    data, machine, run = report.data, report.environment, report.execution
    used, judged = data.calibration, data.evaluation
    parts = [f"calibrated on {used.n} samples of {used.split!r}"] if used else []
    is_divided = used and used.split == judged.split
    parts.append(
        f"evaluated on {judged.n} {'other ' if is_divided else ''}samples of {judged.split!r}"
    )
    if data.label_match != "none":
        parts.append(f"labels matched by {data.label_match}")
    runs = min((timing.runs for timing in report.stages[-1].latency), default="no")
    gpus = {r.environment.gpu: None for r in report.by_provider.values() if r.environment.gpu}
    tuned = [_settings(run.settings)] if run and run.trials else []
    runtime = f"ONNX Runtime {machine.versions['onnxruntime']}"
    runtime = f"OpenVINO {other}" if (other := machine.versions.get("openvino")) else runtime
    return [
        *([f"The model needs: {report.requirements}."] if report.requirements else []),
        f"Data: {data.source}; {', '.join(parts)}.",
        f"Machine: {machine.cpu}, {_threads(machine.threads)}, {runtime}; {runs} timed runs.",
        *(f"GPU: {gpu}. Its fp32 MatMuls may use TF32, as they do by default." for gpu in gpus),
        *(f"Tuned for the final model only: {settings}." for settings in tuned),
        "Brackets hold 95% confidence intervals. The lower KL is, and the higher cosine and SNR "
        "are, the closer a model is to fp32.",
    ]


def _threads(count: int) -> str:
    return f"{count} thread{'s' * (count != 1)}"


def _settings(settings: Settings) -> str:
    mode = "parallel" if settings.parallel else "sequential"
    return f"{_threads(settings.threads)}, optimization {settings.optimization}, {mode}"


def passes(report: Report) -> Table:
    rows = [
        [stage.name, *row]
        for stage in report.stages
        for row in (("size", f"{figure(stage.size_bytes / 1e6)} MB"), *stage.steps)
    ]
    for trial in report.execution.trials if report.execution else ():
        gain = f"{interval(trial.speedup, 1, '.2f')} times as fast as the best before it"
        rows.append(["tune_runtime", _settings(trial.settings), gain + ": kept" * trial.kept])
    return Table(["Pass", "Step", "Result"], rows)
