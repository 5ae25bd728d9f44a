"""Timing models in turn, so that a change in the machine's load touches all of them alike."""

import time
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from pipeline.evaluate.intervals import Estimate, bootstrap
from pipeline.evaluate.options import LatencyOptions
from pipeline.progress import track
from pipeline.runtime import Session
from pipeline.signature import Arrays, batch_size

_BUDGET_SECONDS = 5
_FEWEST_RUNS, _MOST_RUNS = 15, 200


class Latency(BaseModel, frozen=True):
    provider: str
    batch_size: int
    runs: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    throughput: float
    """Samples per second."""
    speedup: Estimate | None = None
    """The median of the first model's time over this one's, run by run."""


def measure_latency(
    sessions: Sequence[Session], provider: str, batch: Arrays, options: LatencyOptions
) -> list[Latency]:
    def one_round() -> list[float]:
        seconds = []
        for session in sessions:
            started = time.perf_counter()
            session.run(batch)
            seconds.append(time.perf_counter() - started)
        return seconds

    size = batch_size(batch)
    quickest = min((sum(one_round()) for _ in range(options.warmup)), default=_BUDGET_SECONDS)
    runs = options.runs or int(np.clip(_BUDGET_SECONDS / quickest, _FEWEST_RUNS, _MOST_RUNS))
    rounds = track(range(runs), f"Timing batch {size} on {provider}", runs)
    times = np.array([one_round() for _ in rounds]).T

    def summarize(index: int) -> Latency:
        p50, p90, p99 = np.percentile(times[index] * 1000, [50, 90, 99])
        return Latency(
            provider=provider,
            batch_size=size,
            runs=runs,
            p50_ms=p50,
            p90_ms=p90,
            p99_ms=p99,
            throughput=size / times[index].mean(),
            speedup=median_ratio(times[0], times[index]) if index else None,
        )

    return [summarize(index) for index in range(len(sessions))]


def median_ratio(slow: np.ndarray, fast: np.ndarray) -> Estimate:
    ratios = slow / fast
    return bootstrap(lambda chosen: float(np.median(ratios[chosen])), len(ratios))
