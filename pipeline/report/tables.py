"""The report as plain-text tables, which the terminal, Markdown and HTML all show."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pipeline.core.artifact import MODEL_FILE
from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.latency import Latency, Timing
from pipeline.report.model import Comparison, Differences, JudgedOutput, Report, Search, Stage

Result = Report | Comparison | str
"""A string is the error that stopped a run."""

LIBRARIES = {
    "onnxruntime": "With ONNX Runtime",
    "cuda-graph": "With ONNX Runtime, as the CUDA graph that is timed",
    "openvino": "With OpenVINO",
    "pipeline": "With pipeline",
    "optimum": "With Optimum",
    "onnxruntime-genai": "With onnxruntime-genai",
    "sentence-transformers": "With sentence-transformers",
}
ADVICE = "These passes were tried, and lose less. To use them, put this in the recipe:"
_UNMEASURED = "not measured"


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


def verdict_of(result: Result) -> str:
    return "error" if isinstance(result, str) else result.verdict


def explanations(result: Result) -> list[str]:
    """Return the sentences that say where a loss comes from, if there is one."""
    if isinstance(result, Report):
        baseline = explanations(result.baseline) if result.baseline else []
        own = result.diagnosis.summary or ""
        others = [f"{p}: {x}" for p, r in result.other_providers.items() for x in explanations(r)]
        return [*([own] if own not in "".join(baseline) else []), *baseline, *others]
    return [result.explanation] if isinstance(result, Comparison) and result.explanation else []


def columns(result: Report | Comparison, every_stage: bool = False) -> dict[str, Stage]:
    """Return the models that are shown side by side, under their titles."""
    if isinstance(result, Comparison):
        sides = {"old": result.old.final, "new": result.new.final}
        return {f"{side} ({stage.precision})": stage for side, stage in sides.items()}
    stages = result.stages if every_stage else [result.stages[0], *result.stages[1:][-1:]]
    titled: dict[str, Stage] = {}
    for number, stage in enumerate(stages, 1):
        title = f"{stage.precision} ({stage.name})"
        titled[f"{title} {number}" if title in titled else title] = stage
    return titled


def results(result: Report | Comparison) -> Table:
    """Tabulate the first model beside the last, with 95% intervals in brackets."""
    titled = columns(result)
    stages = list(titled.values())
    rows = list(_accuracy_rows(stages, result))
    rows.append(["Size, MB", *(_size(stage, stages[0]) for stage in stages)])
    for where, timings in timings_by_place(stages).items():
        rows += _timing_rows(where, timings)
    if not all(stage.latency for stage in stages):
        rows.append(["Latency", *("" if stage.latency else _UNMEASURED for stage in stages)])
    return Table(["", *titled], rows)


def providers(report: Report) -> Table:
    """Tabulate each provider's final model. A speed-up is over fp32 on the same provider."""
    if not report.other_providers:
        return Table([], [])
    reports = report.by_provider
    finals = [item.stages[-1] for item in reports.values()]
    needs = [item.requirements for item in reports.values()]
    rows = [
        ["Verdict", *(item.own_verdict for item in reports.values())],
        ["Model", MODEL_FILE, *(f"{name}/{MODEL_FILE}" for name in report.other_providers)],
        ["Written in", *(stage.precision for stage in finals)],
        ["Opset", *(str(x.opset) if x else "" for x in needs)],
        ["Oldest ONNX Runtime", *(x.oldest_onnxruntime if x else "" for x in needs)],
        [
            "Accuracy measured on",
            *(r.execution.measured_on for r in reports.values() if r.execution),
        ],
        *_accuracy_rows(finals, report),
        ["Size, MB", *(_size(stage, report.stages[0]) for stage in finals)],
    ]
    for size in dict.fromkeys(timing.batch_size for stage in finals for timing in stage.latency):
        timings = [next((t for t in s.latency if t.batch_size == size), None) for s in finals]
        rows += _timing_rows(f"batch {size}", timings, missing=_UNMEASURED)
    return Table(["", *reports], rows)


def _accuracy_rows(stages: list[Stage], result: Report | Comparison) -> Iterator[list[str]]:
    if result.main_metric.name not in ("", *stages[0].metrics, *stages[-1].metrics):
        yield [result.main_metric.title, *[_UNMEASURED] * len(stages)]
    for metric in map(result.metric, stages[-1].metrics):
        cells = (interval(s.metrics.get(metric.name), metric.factor, metric.style) for s in stages)
        yield [metric.title_with_unit, *cells]


def _timing_rows(
    where: str, timings: list[Latency | None], missing: str = ""
) -> Iterator[list[str]]:
    cells_by_title: dict[str, list[object]] = {
        "Mean time on the samples, ms": [t and t.mean_ms and figure(t.mean_ms) for t in timings],
        "Worst case, ms": [t and t.worst_case and _worst_case(t.worst_case) for t in timings],
        "Median time, ms": [t and figure(t.p50_ms) for t in timings],
        "p90 / p99, ms": [t and f"{figure(t.p90_ms)} / {figure(t.p99_ms)}" for t in timings],
        "Samples per second": [t and figure(t.throughput) for t in timings],
        "First token, ms": [t and t.first_token_ms and figure(t.first_token_ms) for t in timings],
        "Tokens per second": [
            t and t.tokens_per_second and figure(t.tokens_per_second) for t in timings
        ],
        "Speed-up over fp32": [t and interval(t.speedup, 1, ".2f") for t in timings],
        "Matrix products": [t and _counts(t.products, "in") for t in timings],
        "Nodes": [t and _counts(t.nodes, "on") for t in timings],
    }
    yield [f"Timed: {where}", *[""] * len(timings)]
    for title, texts in cells_by_title.items():
        if any(texts):
            yield [f"  {title}", *(missing if x is None else str(x) for x in texts)]


def _worst_case(timing: Timing) -> str:
    ratio = f" ({timing.speedup.value:.2f}× as fast as fp32)" if timing.speedup else ""
    return figure(timing.p50_ms) + ratio


def _counts(counts: Mapping[str, int], word: str) -> str:
    return ", ".join(f"{count} {word} {name}" for name, count in counts.items())


def timings_by_place(stages: list[Stage]) -> dict[str, list[Latency | None]]:
    """Return every stage's timing, for each provider and batch size."""
    found = [{t.where: t for t in stage.latency} for stage in stages]
    return {where: [row.get(where) for row in found] for timed in found for where in timed}


def goals(result: Report | Comparison) -> Table:
    return Table(
        ["Goal", "Verdict", "Result"], [[g.name, g.verdict, g.summary] for g in result.goals]
    )


def changes(comparison: Comparison) -> Table:
    return Table(["Changed", "How"], [[change.kind, change.text] for change in comparison.changes])


def steps(report: Report) -> Table:
    rows = [
        [
            s.stage,
            interval(s.drop, 100, "z.2f"),
            interval(s.agreement, 100, ".1f"),
            f"{s.snr_db:.1f}",
        ]
        for s in report.diagnosis.steps
    ]
    return Table(["Stage, against the one before", "Drop, points", "Agreement, %", "SNR, dB"], rows)


def layers(report: Report, limit: int) -> Table:
    ranked = report.diagnosis.layers
    total = sum(layer.error for layer in ranked) or 1
    rows = [[x.name, x.activations, f"{x.error / total:.1%}"] for x in ranked[:limit]]
    return Table(["Layer", "Activations", "Share of the error"], rows)


def classes(differences: Differences) -> Table:
    rows = [[c.name, *map(str, (c.n, c.right_before, c.right_after))] for c in differences.classes]
    return Table(["Class", "Samples", "Right before", "Right after"], rows)


def ious(differences: Differences) -> Table:
    """Tabulate each class's IoU, beginning with those that lost most."""
    ordered = sorted(differences.ious, key=lambda x: (x.after or 0) - (x.before or 0))
    rows = [
        [x.name, *("" if iou is None else f"{100 * iou:.2f}" for iou in (x.before, x.after))]
        for x in ordered
    ]
    return Table(["Class", "IoU before, %", "IoU after, %"], rows)


def flip_counts(differences: Differences) -> str:
    text = f"{differences.changed} of {differences.n} results changed"
    if differences.are_scores:
        return f"{differences.changed} of {differences.n} scores moved by more than 0.01."
    is_split = differences.lost or differences.gained
    return text + (
        f": {differences.lost} got worse, {differences.gained} better." if is_split else "."
    )


def candidates(search: Search) -> Table:
    """Tabulate the tuning's candidates, the fastest first."""
    rows = [
        [
            item.name,
            item.outcome,
            f"{item.speedup.value:.2f}×",
            f"{item.loss * 100:z.2f}",
            "" if item.kl is None else f"{item.kl:.2g}",
            figure(item.size_bytes / 1e6),
            str(item.n),
        ]
        for item in sorted(search.candidates, key=lambda item: -item.speedup.value)
    ]
    header = ["Candidate", "Outcome", "Speed-up", search.loss_title, "KL", "Size, MB", "Samples"]
    return Table(header, rows)


def overview(results: Mapping[str, Result]) -> Table:
    rows = []
    for name, result in results.items():
        cells = ["", "", ""]
        if isinstance(result, Report):
            final, drops = result.stages[-1], (g for g in result.goals if g.name == "max_drop")
            cells = [
                next((interval(goal.measured, 100, "z.2f") for goal in drops), _UNMEASURED),
                next((f"{t.speedup.value:.2f}×" for t in final.latency if t.speedup), ""),
                figure(final.size_bytes / 1e6),
            ]
        rows.append([name, verdict_of(result), *cells])
    return Table(["Recipe", "Verdict", "Drop, points", "Speed-up", "Size, MB"], rows)


def _size(stage: Stage, reference: Stage) -> str:
    size, ratio = figure(stage.size_bytes / 1e6), reference.size_bytes / stage.size_bytes
    return f"{size} ({ratio:.2f}× smaller)" if ratio > 1.005 else size


def outputs(report: Report) -> Table:
    rows = [
        [x.name, x.role.replace("_", " "), _fidelity(x), x.goal.verdict] for x in report.outputs
    ]
    return Table(["Output", "Taken for", "Against fp32", "Verdict"], rows)


def _fidelity(output: JudgedOutput) -> str:
    if output.agreement:
        return output.changes or f"{output.agreement.value:.1%} the same"
    return f"error {output.error.overall.value:.1%}" if output.error else "not judged"


def interval(estimate: Estimate | None, factor: float, style: str) -> str:
    if estimate is None:
        return ""
    value, low, high = (
        format(x * factor, style) for x in (estimate.value, estimate.low, estimate.high)
    )
    # One value, as an evaluate_func gives, has no interval.
    return value if estimate.n == 1 and low == high else f"{value} [{low}, {high}]"


def figure(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"
