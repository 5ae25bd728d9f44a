"""Finding the session options under which a model is fastest."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.latency import median_ratio, time_in_turn
from pipeline.evaluate.options import LatencyOptions
from pipeline.sessions import Settings, session_for
from pipeline_runtime.batching import Arrays
from pipeline_runtime.sessions.settings import LEVELS

_RUNS = 21
# The defaults hold on more machines than a narrow win does.
_LEAST_GAIN = 1.03


class SettingsTrial(BaseModel, frozen=True):
    settings: Settings
    speedup: Estimate
    """The speed-up over the best settings before it."""
    kept: bool


def fastest_settings(
    model: Path, start: Settings, batches: Sequence[Arrays], vary_threads: bool
) -> tuple[Settings, list[SettingsTrial]]:
    """Find the fastest session options, and return them with the trials.

    Each option is tried against the best so far, so that at most two sessions are open.
    """
    best, session, trials = start, session_for(model, start), []
    for change in _changes(start, vary_threads):
        settings = best.model_copy(update=change)
        sessions = [session, session_for(model, settings)]
        times = time_in_turn(sessions, batches, LatencyOptions(runs=_RUNS))
        speedup = median_ratio(*times)
        trials.append(
            SettingsTrial(settings=settings, speedup=speedup, kept=speedup.low > _LEAST_GAIN)
        )
        if trials[-1].kept:
            best, session = settings, sessions[1]
        del sessions
    return best, trials


def with_working_replays(model: Path, settings: Settings, batch: Arrays | None) -> Settings:
    """Return the settings without CUDA graphs if the provider cannot capture this model."""
    session = session_for(model, settings)
    if session.replays and batch:
        session.calls_to_time([batch])
    return settings.model_copy(
        update={"cuda_graphs": session.replays.most if session.replays else 0}
    )


def _changes(start: Settings, vary_threads: bool) -> Iterator[dict[str, Any]]:
    """Yield the changes that are worth trying. A GPU has no use for threads or parallel nodes."""
    has_options = start.target.uses_onnxruntime
    if not start.target.is_gpu:
        halvings = range(1, start.threads.bit_length() if vary_threads else 0)
        yield from ({"threads": start.threads >> times} for times in halvings)
        yield from [{"parallel": True}] * has_options
    if has_options and not start.target.optimization:
        yield from ({"optimization": level} for level in LEVELS if level != start.optimization)
