"""The geometry of the page's charts. Positions are percentages of the chart's width."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.latency import Latency, at_worst
from pipeline.report import tables
from pipeline.report.model import Comparison, Report, Search, Stage
from pipeline.report.tables import figure, interval
from pipeline.tasks.metrics import Metric

_BINS = 48
_OPERATORS = 8


@dataclass(frozen=True)
class Mark:
    """A row of a chart: a bar, a point with its interval, or a histogram."""

    label: str
    text: str
    end: float = 0
    start: float = 0
    point: float | None = None
    heights: tuple[float, ...] = ()
    verdict: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    marks: list[Mark]
    axis: tuple[str, str] | None = None
    rules: tuple[Mark, ...] = ()
    """Lines across every row, each at its ``point`` and styled by its ``label``."""


def bars(title: str, values: Mapping[str, float], unit: str, top: float | None = None) -> Chart:
    top = top or max(values.values(), default=0) or 1
    marks = [Mark(k, f"{figure(v)}{unit}", min(100 * v / top, 100)) for k, v in values.items()]
    return Chart(title, marks)


def intervals(metric: Metric, stages: Mapping[str, Stage]) -> Chart:
    factor, style = metric.factor, metric.style
    found: dict[str, Estimate] = {
        k: s.metrics[metric.name] for k, s in stages.items() if metric.name in s.metrics
    }
    low, high = min(e.low for e in found.values()), max(e.high for e in found.values())

    def place(value: float) -> float:
        return 100 * (value - low) / (high - low) if high > low else 50

    marks = [
        Mark(name, interval(e, factor, style), place(e.high), place(e.low), place(e.value))
        for name, e in found.items()
    ]
    axis = format(low * factor, style), format(high * factor, style)
    return Chart(metric.title_with_unit, marks, axis)


def drops(result: Report | Comparison) -> list[Chart]:
    """Chart each paired drop against its goal, which its whole interval has to be within."""
    judged: dict[str, Report | Comparison] = {"against the old run": result}
    if isinstance(result, Report):
        judged = {"against fp32": result}
        judged |= {"against the baseline": result.baseline} if result.baseline else {}
    metric = result.main_metric
    title = f"{metric.loss_title}, {'%' if metric.is_relative else 'points'}"
    return [
        _against_goal(title, label, goal.measured, goal.limit, goal.verdict)
        for label, own in judged.items()
        for goal in own.goals
        if goal.name == "max_drop" and goal.measured
    ]


def _against_goal(title: str, label: str, drop: Estimate, limit: float, verdict: str) -> Chart:
    low, high = min(drop.low, 0), max(drop.high, limit)
    room = (high - low) / 8 or 0.01
    low, high = low - room, high + room

    def place(value: float) -> float:
        return 100 * (value - low) / (high - low)

    ends = place(drop.high), place(drop.low), place(drop.value)
    mark = Mark(label, interval(drop, 100, "z.2f"), *ends, verdict=verdict)
    rules = (
        Mark("zero", "0", point=place(0)),
        Mark("goal", f"goal {100 * limit:g}", point=place(limit)),
    )
    return Chart(title, [mark], rules=rules)


def latencies(stages: Mapping[str, Stage]) -> list[Chart]:
    charts = []
    for where, timings in tables.timings_by_place(list(stages.values())).items():
        timed: dict[str, Latency] = {}
        for name, own in zip(stages, timings, strict=True):
            timed |= {name: own} if own else {}
            timed |= {"its worst case": at_worst(own)} if own and own.worst_case else {}
        # One stalled run would squeeze all the others into a corner.
        top = 1.1 * max(min(t.p99_ms, 2 * t.p50_ms) for t in timed.values())
        marks = []
        for name, timing in timed.items():
            times = np.minimum(timing.times_ms or [timing.p50_ms], top)
            counts = np.histogram(times, _BINS, (0, top))[0]
            text = f"{figure(timing.usual_ms)} ms" + " on average" * bool(timing.mean_ms)
            text += f", {timing.speedup.value:.2f}× as fast" if timing.speedup else ""
            marks.append(Mark(name, text, heights=tuple(100 * counts / counts.max())))
        charts.append(Chart(f"Time of each run ({where})", marks, ("0", f"≥ {figure(top)} ms")))
    return charts


def sizes(stages: Mapping[str, Stage]) -> Chart:
    return bars("Size", {name: stage.size_bytes / 1e6 for name, stage in stages.items()}, " MB")


def operators(stages: Mapping[str, Stage]) -> list[Chart]:
    """Chart each model's time by operator, on one scale so that the models can be compared."""
    profiles = {
        f"{name}, {timing.where}" + ", worst case" * bool(timing.worst_case): timing.operators_ms
        for name, stage in stages.items()
        for timing in stage.latency
        if timing.operators_ms
    }
    top = max((time for times in profiles.values() for time in times.values()), default=0)
    charts = []
    for title, times in profiles.items():
        shown = dict(list(times.items())[:_OPERATORS])
        if rest := list(times.values())[_OPERATORS:]:
            shown[f"{len(rest)} others"] = sum(rest)
        charts.append(bars(title, shown, " ms", top))
    return charts


def layers(report: Report) -> Chart:
    """Chart each quantized layer's measured effect, or else the noise that was predicted for it."""
    errors = {layer.name: layer.error for layer in report.diagnosis.layers}
    title = "Share of the output's error, measured by switching each layer to int8"
    if not errors:
        errors = report.diagnosis.predicted_noise
        title = "Share of the rounding noise, predicted at each layer's own output"
    total = sum(errors.values()) or 1
    worst = sorted(errors, key=lambda name: -errors[name])
    return bars(title, {name: 100 * errors[name] / total for name in worst}, "%")


@dataclass(frozen=True)
class Dot:
    name: str
    outcome: str
    x: float
    y: float
    """The distance from the top."""


@dataclass(frozen=True)
class Plot:
    dots: list[Dot]
    edges: list[tuple[Dot, Dot]]
    """The lines between the candidates that no other beats on both axes."""
    budget: float
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def frontier(search: Search) -> Plot:
    candidates = search.candidates
    speeds = [item.speedup.value for item in candidates]
    left, right = min(0.9 * min(speeds), 1), max(1.05 * max(speeds), 1)
    # A ruined candidate sits at the top edge, so that the others can be told apart.
    worst = min(max(item.loss for item in candidates), 4 * search.budget or 1)
    top = 1.15 * max(worst, search.budget) or 0.01

    def down(loss: float) -> float:
        return round(100 - 100 * float(np.clip(loss / top, 0, 1)), 1)

    def across(speed: float) -> float:
        return round(100 * (speed - left) / (right - left), 1)

    dots = [Dot(c.name, c.outcome, across(c.speedup.value), down(c.loss)) for c in candidates]
    best = [dot for dot in dots if not any(d.x > dot.x and d.y >= dot.y for d in dots)]
    shares = (0, 0.25, 0.5, 0.75, 1)
    return Plot(
        dots,
        list(pairwise(sorted(best, key=lambda dot: dot.x))),
        down(search.budget),
        [(100 * share, f"{left + share * (right - left):.2f}×") for share in shares],
        [(down(share * top), f"{100 * share * top:.2f}") for share in shares],
    )
