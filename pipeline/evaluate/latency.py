"""Timing models in turn, so that a change in the machine's load touches all of them alike."""

import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydantic import BaseModel

from pipeline.core.artifact import Artifact
from pipeline.core.batching import Arrays, batch_size
from pipeline.core.progress import track
from pipeline.evaluate.disturbance import Disturbance
from pipeline.evaluate.intervals import Estimate, median
from pipeline.evaluate.options import LatencyOptions
from pipeline.evaluate.profile import profile
from pipeline.runtime.session import Session
from pipeline.runtime.settings import Settings

_BUDGET_SECONDS = 5
_FEWEST_RUNS, _MOST_RUNS = 15, 200
_STORED_RUNS = 500
_DISTURBING_CORES = 0.25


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
    first_token_ms: float | None = None
    """Of generation: the median time for the prompt or the encoder, and one token."""
    tokens_per_second: float | None = None
    """After the first."""
    disturbance: float | None = None
    """How many of its cores other processes took meanwhile. ``None`` if too short to tell."""
    times_ms: list[float] = []
    """Each timed run, or an even selection of them."""
    operators_ms: dict[str, float] = {}
    """The profiled time of a run, by operator. On the CPU only."""
    nodes: dict[str, int] = {}
    """How many nodes ran on each provider."""
    products: dict[str, int] = {}
    """How many matrix products, convolutions and attentions ran in each precision."""
    products_elsewhere: list[str] = []
    """The operators of those that ran on another provider."""

    @property
    def is_disturbed(self) -> bool:
        return (self.disturbance or 0) > _DISTURBING_CORES

    @property
    def where(self) -> str:
        return f"{self.provider}, batch {self.batch_size}"


def time_in_turn(
    sessions: Sequence[Session], batches: Sequence[Arrays], options: LatencyOptions
) -> np.ndarray:
    """Seconds, as ``[sessions, runs]``."""
    calls = [[session.call_to_time(batch) for session in sessions] for batch in batches]

    def one_round(number: int) -> list[float]:
        seconds = []
        for call in calls[number % len(calls)]:
            started = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - started)
        return seconds

    size = batch_size(batches[0])
    quickest = min((sum(one_round(0)) for _ in range(options.warmup)), default=_BUDGET_SECONDS)
    runs = options.runs or int(np.clip(_BUDGET_SECONDS / quickest, _FEWEST_RUNS, _MOST_RUNS))
    rounds = track(range(runs), f"Timing batch {size} on {sessions[0].target.name}", runs)
    return np.array([one_round(number) for number in rounds]).T


def measure_latency(
    sessions: Sequence[Session], batches: Sequence[Arrays], options: LatencyOptions
) -> list[Latency]:
    """Sessions that were opened for profiling are profiled first, and then timed without it."""
    profiles = [profile(session, batches[0]) for session in sessions]
    others = Disturbance(sessions[0].threads)
    times = time_in_turn(sessions, batches, options)
    disturbance = others.cores()
    timings = summarize(times, sessions[0].target.name, batch_size(batches[0]))
    return [
        timing.model_copy(update={"disturbance": disturbance, **vars(where)})
        for timing, where in zip(timings, profiles, strict=True)
    ]


def summarize(times: np.ndarray, provider: str, size: int) -> list[Latency]:
    """Of each row of seconds, beside the first."""

    def of_row(index: int) -> Latency:
        p50, p90, p99 = np.percentile(times[index] * 1000, [50, 90, 99])
        return Latency(
            provider=provider,
            batch_size=size,
            runs=times.shape[1],
            p50_ms=p50,
            p90_ms=p90,
            p99_ms=p99,
            throughput=size / times[index].mean(),
            speedup=median_ratio(times[0], times[index]) if index else None,
            times_ms=(times[index, :: -(-times.shape[1] // _STORED_RUNS)] * 1000).round(4).tolist(),
        )

    return [of_row(index) for index in range(len(times))]


def time_models(
    models: Mapping[Artifact, Settings],
    batches: Sequence[Sequence[Arrays]],
    options: LatencyOptions,
    unprofiled: Collection[Artifact] = (),
) -> dict[Artifact, list[Latency]]:
    """At each batch size. A session profiles once, so only the first has operator times."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        sessions = [
            Session(a.model_path, s, profile_in=None if a in unprofiled else Path(folder))
            for a, s in models.items()
        ]
        timings = [measure_latency(sessions, sized, options) for sized in batches]
    return {artifact: [row[index] for row in timings] for index, artifact in enumerate(models)}


def median_ratio(slow: np.ndarray, fast: np.ndarray) -> Estimate:
    return median(slow / fast)
