"""Goals on time and size."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.evaluate.intervals import Estimate, median
from pipeline.recipe.goals import Goals
from pipeline.report.model import Goal, Stage
from pipeline.verdict import goals as judging
from pipeline.verdict.goals import judge, unjudged


def judge_cost(stages: Sequence[Stage], goals: Goals, provider: str) -> Iterator[Goal]:
    """Judge the final model's size, and its time at every provider and batch size."""
    final, is_export = stages[-1], len(stages) == 1
    for timing in final.latency:
        where = timing.where
        if (wanted := goals.min_speedup) and not (timing.speedup or is_export):
            reason = "goals.min_speedup cannot be judged: fp32 was not timed."
            yield unjudged("min_speedup", wanted, reason, where)
        elif wanted:
            ratio = timing.speedup or Estimate.exact(1, timing.runs)
            yield judge("min_speedup", wanted, "Speed-up", ratio, judging.RATIO, where)
        if wanted := goals.max_latency_ms:
            time = median(np.array((timing.worst_case or timing).times_ms))
            title = "Median time" + " in the worst case" * bool(timing.worst_case)
            yield judge("max_latency_ms", wanted, title, time, judging.MILLISECONDS, where)
    if wanted := goals.max_size_mb:
        size = Estimate.exact(final.size_bytes / 1e6)
        yield judge("max_size_mb", wanted, "Size", size, judging.MEGABYTES)
    yield from untimed_goals(final, provider, goals, ("min_speedup", "max_latency_ms"))


def untimed_goals(final: Stage, provider: str, goals: Goals, names: Sequence[str]) -> list[Goal]:
    """Return an undecided goal for each named one that is set, if the model was not timed."""
    return [
        unjudged(
            name,
            wanted / 100 if name == "max_slowdown" else wanted,
            f"goals.{name} cannot be judged: latency was not measured on {provider}.",
            provider,
        )
        for name in names
        if not final.latency and (wanted := getattr(goals, name)) is not None
    ]
