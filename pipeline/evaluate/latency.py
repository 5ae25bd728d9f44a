"""Timing models in turn, so that a change in the machine's load touches all of them alike.

A model that does less work on easy inputs has the median time of an easy input. So it is timed on
many real samples, its speed-up is a ratio of means, and its worst case is timed beside it.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from pipeline.core.artifact import Artifact
from pipeline.core.progress import track
from pipeline.evaluate.intervals import Estimate, bootstrap, median
from pipeline.evaluate.machine import Disturbance
from pipeline.evaluate.options import LatencyOptions
from pipeline.evaluate.profile import profile
from pipeline.sessions import Settings, session_for
from pipeline_runtime.batching import Arrays, batch_size
from pipeline_runtime.sessions.session import Session

_BUDGET_SECONDS = 5
_FEWEST_RUNS, _MOST_RUNS = 15, 200
_STORED_RUNS = 500
# A model that fits in the CPU's cache takes some twenty runs to win it back from the others.
_SETTLING_RUNS, _SETTLING_SECONDS = 30, 0.025
_DISTURBING_CORES = 0.25
_IF_ANY: Any = Field(None, exclude_if=lambda value: value is None)


class Timing(BaseModel, frozen=True):
    """A model's timing under another condition than the usual one."""

    p50_ms: float
    mean_ms: float | None = _IF_ANY
    speedup: Estimate | None = None
    times_ms: list[float] = []


class Latency(BaseModel, frozen=True):
    provider: str
    batch_size: int
    graph: str | None = _IF_ANY
    """The graph, if the model's graphs are timed apart."""
    runs: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    mean_ms: float | None = _IF_ANY
    """The mean over real samples, if the model's work depends on their content."""
    worst_case: Timing | None = _IF_ANY
    """Such a model's timing when every sample takes its longest path."""
    throughput: float
    """Samples per second."""
    speedup: Estimate | None = None
    """The median of the first model's time over this one's, run by run.

    With ``mean_ms``, it is the ratio of their mean times.
    """
    first_token_ms: float | None = None
    """In generation, the median time for the prompt or the encoder, and one token."""
    tokens_per_second: float | None = None
    """The rate of generation after the first token."""
    disturbance: float | None = None
    """How many of its cores other processes took meanwhile. ``None`` if too short to tell."""
    times_ms: list[float] = []
    """Each timed run, or an even selection of them."""
    cold: Timing | None = None
    """Each turn's first run, right after another model's. ``None`` if it was the only one."""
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
    def usual_ms(self) -> float:
        return self.mean_ms or self.p50_ms

    @property
    def where(self) -> str:
        return f"{self.provider}, batch {self.batch_size}" + f", {self.graph}" * bool(self.graph)


def models_to_time(artifacts: Sequence[Artifact]) -> list[tuple[Artifact, Path]]:
    """Return each model's file, and then the worst case of each one that varies in work."""
    worst = [(item, item.worst_case_path) for item in artifacts if item.varies_in_work]
    return [*((item, item.model_path) for item in artifacts), *worst]


def varying(artifacts: Sequence[Artifact]) -> list[int]:
    """Return the indices of the models that vary in work."""
    return [index for index, item in enumerate(artifacts) if item.varies_in_work]


def time_in_turn(
    sessions: Sequence[Session],
    batches: Sequence[Arrays],
    options: LatencyOptions,
    every_batch: bool = False,
) -> np.ndarray:
    """Time the sessions in turn, and return the seconds as ``[sessions, runs]``."""
    return _turns(sessions, batches, options, every_batch)[-1]


def _turns(
    sessions: Sequence[Session],
    batches: Sequence[Arrays],
    options: LatencyOptions,
    every_batch: bool,
) -> np.ndarray:
    """Return the seconds of each turn's first run and of its last, as ``[2, sessions, turns]``."""
    calls = [session.calls_to_time(batches) for session in sessions]
    warmups = [[_seconds(own[0]) for own in calls] for _ in range(options.warmup)]
    quickest = np.min(warmups, axis=0) if warmups else np.full(len(calls), _BUDGET_SECONDS)
    settling = np.minimum(_SETTLING_SECONDS / quickest, _SETTLING_RUNS).astype(int)
    affordable = _BUDGET_SECONDS / (quickest @ (settling + 1))
    runs = options.runs or int(np.clip(affordable, _FEWEST_RUNS, _MOST_RUNS))
    if every_batch:
        runs += -runs % len(batches)

    def turn(own: Sequence[Callable[[], object]], number: int, before: int) -> tuple[float, float]:
        seconds = [_seconds(own[(number + n) % len(own)]) for n in (*range(before), 0)]
        return seconds[0], seconds[-1]

    title = f"Timing batch {batch_size(batches[0])} on {sessions[0].settings.provider}"
    rounds = (
        [turn(own, number, before) for own, before in zip(calls, settling, strict=True)]
        for number in track(range(runs), title, runs)
    )
    return np.array([*rounds]).T


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def measure_latency(
    sessions: Sequence[Session],
    batches: Sequence[Arrays],
    options: LatencyOptions,
    varied: Sequence[int] = (),
) -> list[Latency]:
    """Time the sessions. Those that were opened for profiling are profiled first.

    The last sessions are the worst cases of those in ``varied``, and give them their profiles.
    """
    profiles = [profile(session, batches[0]) for session in sessions]
    for index in reversed(varied):
        profiles[index] = profiles.pop()
    others = Disturbance(sessions[0].threads)
    times = _turns(sessions, batches, options, bool(varied))
    disturbance, has_settled = others.cores(), not np.array_equal(*times)
    first, last = (
        summarize(x, sessions[0].settings.provider, batch_size(batches[0]), varied) for x in times
    )
    colds = [Timing(**vars(timing)) if has_settled else None for timing in first]
    return [
        timing.model_copy(update={"disturbance": disturbance, "cold": cold, **vars(where)})
        for timing, cold, where in zip(last, colds, profiles, strict=True)
    ]


def summarize(
    times: np.ndarray, provider: str, size: int, varied: Sequence[int] = ()
) -> list[Latency]:
    """Summarize each row of seconds, with its speed-up over the first row.

    The last rows are the worst cases of the rows in ``varied``, and become part of those.
    """
    count = len(times) - len(varied)
    worst = dict(zip(varied, range(count, len(times)), strict=True))

    def of_row(index: int) -> Latency:
        p50, p90, p99 = np.percentile(times[index] * 1000, [50, 90, 99]).round(6)
        is_varied = index in worst
        return Latency(
            provider=provider,
            batch_size=size,
            runs=times.shape[1],
            p50_ms=p50,
            p90_ms=p90,
            p99_ms=p99,
            mean_ms=1000 * times[index].mean() if is_varied else None,
            worst_case=Timing(**vars(of_row(worst[index]))) if is_varied else None,
            throughput=size / times[index].mean(),
            speedup=speedup(times[0], times[index], is_varied) if index else None,
            times_ms=(times[index, :: -(-times.shape[1] // _STORED_RUNS)] * 1000).round(4).tolist(),
        )

    return [of_row(index) for index in range(count)]


def at_worst(timing: Latency) -> Latency:
    """Return the timing with its worst case's figures in place of those on the samples."""
    if not (worst := timing.worst_case):
        return timing
    (own,) = summarize(np.array([worst.times_ms]) / 1000, timing.provider, timing.batch_size)
    figures = own.model_dump(exclude_unset=True, exclude={"worst_case", "runs"})
    return timing.model_copy(update=figures | {"speedup": worst.speedup, "cold": None})


def time_models(
    models: Mapping[Artifact, Settings],
    batches: Sequence[Sequence[Arrays]],
    options: LatencyOptions,
    unprofiled: Collection[Artifact] = (),
) -> dict[Artifact, list[Latency]]:
    """Time the models at each batch size. Only the first size has times for each operator."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        sessions = [
            session_for(path, models[a], profile_in=None if a in unprofiled else Path(folder))
            for a, path in models_to_time([*models])
        ]
        timings = [
            measure_latency(sessions, sized, options, varying([*models])) for sized in batches
        ]
    return {artifact: [row[index] for row in timings] for index, artifact in enumerate(models)}


def median_ratio(slow: np.ndarray, fast: np.ndarray) -> Estimate:
    return median(slow / fast)


def speedup(slow: np.ndarray, fast: np.ndarray, varies_in_work: bool) -> Estimate:
    """Estimate how many times as fast a model is, from the times of the same turns."""
    if varies_in_work:
        return bootstrap(lambda turns: slow[turns].sum() / fast[turns].sum(), len(slow))
    return median_ratio(slow, fast)
