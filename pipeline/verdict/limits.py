"""``goals.limits``: bounds on any metric."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.evaluate.intervals import Estimate, difference
from pipeline.evaluate.latency import Latency
from pipeline.evaluate.metrics import ModelComparison, estimate, measure_drop
from pipeline.recipe.goals import COSTS, Limit
from pipeline.report.model import Goal, Stage
from pipeline.tasks.base import Task
from pipeline.tasks.metrics import Metric, find_metric
from pipeline.tasks.scores import Statistic
from pipeline.verdict.goals import Quantity, failed, judge, unjudged
from pipeline_runtime.errors import listing

_PERCENTILES = {
    "min": 0,
    "p50": 50,
    "p75": 75,
    "p90": 90,
    "p95": 95,
    "p99": 99,
    "p999": 99.9,
    "max": 100,
}


def judge_limits(
    limits: Sequence[Limit], comparison: ModelComparison, stages: Sequence[Stage], task: Task
) -> Iterator[Goal]:
    first, last = stages[0], stages[-1]
    for limit in limits:
        metric = metric_of(limit, task)
        name = metric.name
        if name == "size_bytes":
            base, final = (Estimate.exact(stage.size_bytes) for stage in (first, last))
            yield _judge(limit, metric, base, final, Quantity(" MB", 1e-6, None, style=".4g"))
        elif name in COSTS and last.latency and (first.latency or limit.of == "value"):
            for before, after in zip(first.latency or last.latency, last.latency, strict=True):
                is_time = name.startswith("latency")
                unit = (
                    Quantity(" ms", 1, "runs", style=".4g")
                    if is_time
                    else Quantity("/s", 1, "runs")
                )
                times = _time(name, before), _time(name, after)
                base, final = map(estimate, times)
                yield _judge(limit, metric, base, final, unit, measure_drop(*times), after.where)
        elif name in last.metrics and (name in first.metrics or limit.of == "value"):
            final = last.metrics[name]
            base, pair = (
                first.metrics.get(name, final),
                [m.get(name) for m in comparison.statistics],
            )
            drop = measure_drop(pair[0], pair[1]) if pair[0] and pair[1] else None
            yield _judge(limit, metric, base, final, _unit(limit, metric, final), drop)
        elif name in comparison.reference:
            goal = _unjudged(limit, name, "it is NaN")
            yield failed(goal, f"{metric.title} is NaN for the final model, and not for fp32.")
        else:
            yield _unjudged(
                limit, name, f"it was not measured. The metrics are {listing(last.metrics)}"
            )


def judge_accuracy_limits(
    limits: Sequence[Limit], comparison: ModelComparison, task: Task
) -> list[Goal]:
    """Judge the limits that are on neither time nor size."""
    sides = comparison.reference, comparison.final
    stages = [Stage(name="", precision="fp32", size_bytes=0, metrics=x) for x in sides]
    own = [limit for limit in limits if limit.metric not in COSTS]
    return list(judge_limits(own, comparison, stages, task))


def metric_of(limit: Limit, task: Task) -> Metric:
    name = task.main_metric.name if limit.metric == "main" else limit.metric
    return find_metric(name, task.metrics)


def judge_between_runs(limit: Limit, metric: Metric, old: Estimate, new: Estimate) -> Goal:
    """Judge a limit with an earlier run in the place of fp32. The interval is not paired."""
    unit = _unit(limit, metric, new)
    return _judge(limit, metric, old, new, unit, difference(old, new), against="the old run")


def _unit(limit: Limit, metric: Metric, final: Estimate) -> Quantity:
    unit = Quantity("", counts="samples" if final.n > 1 else None, style=".4g")
    sign = " points" if limit.of == "change" else "%"
    return Quantity(sign, 100, unit.counts) if metric.is_percentage else unit


def _time(name: str, timing: Latency) -> Statistic:
    kind, _, statistic = name.partition("_")
    if kind == "throughput":
        # The shortest run has the highest throughput.
        statistic = {"min": "max", "max": "min"}.get(statistic, statistic)

    def of(times: np.ndarray) -> float:
        time = times.mean() if statistic == "avg" else np.percentile(times, _PERCENTILES[statistic])
        return float(time if kind == "latency" else 1000 * timing.batch_size / time)

    return Statistic(of, np.array(timing.times_ms), "smooth")


def _judge(
    limit: Limit,
    metric: Metric,
    base: Estimate,
    final: Estimate,
    unit: Quantity,
    drop: Estimate | None = None,
    where: str | None = None,
    against: str = "fp32",
) -> Goal:
    measured, name, title = final, metric.name, metric.title
    if limit.of != "value":
        drop = drop or Estimate.exact(base.value - final.value)
        ends = [-drop.high, -drop.value, -drop.low]
        title = f"Change in {title}" + ("" if against == "fp32" else f" from {against}")
        if limit.of == "ratio":
            if not base.value:
                return _unjudged(limit, name, f"{against}'s value is 0")
            ends, title = (
                sorted(1 + end / base.value for end in ends),
                f"{metric.title}, relative to {against}",
            )
            unit = Quantity("%", 100, unit.counts)
        measured = Estimate(low=ends[0], value=ends[1], high=ends[2], n=drop.n)
    return judge(_goal_name(limit, name), _bound(limit) * unit.factor, title, measured, unit, where)


def _unjudged(limit: Limit, name: str, reason: str) -> Goal:
    summary = f"The limit on {name} cannot be judged: {reason}."
    return unjudged(_goal_name(limit, name), _bound(limit), summary)


def _goal_name(limit: Limit, metric: str) -> str:
    suffix = "" if limit.of == "value" else f"_{limit.of}"
    return f"{'min' if limit.max is None else 'max'}_{metric}{suffix}"


def _bound(limit: Limit) -> float:
    return limit.max if limit.max is not None else limit.min or 0.0
