"""Tuning: finding the passes that give the fastest model within the goals."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.latency import summarize, time_in_turn
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.options import LatencyOptions
from pipeline.passes.base import Context, Pass, plain_passes
from pipeline.recipe.schema import Recipe
from pipeline.report.model import Candidate, Search
from pipeline.sessions import session_for
from pipeline.tune.layers import search_layers
from pipeline.tune.ranks import search_ranks
from pipeline.tune.tokens import search_tokens, token_schedules
from pipeline.tune.trials import OutOfTime, Trial, Trials
from pipeline_runtime.batching import Arrays, batch_size
from pipeline_runtime.errors import listing

# Fewer tokens buy far more speed for the same loss than coarser activations do, so the budget is
# kept for them.
_BUDGET_BEFORE_TOKENS = 0.5
# The first low ranks buy more speed than the last tokens do.
_BUDGET_OF_RANKS = 0.25
_TIMED_RUNS = 25
# Closer times than this are a tie, which the safer candidate wins.
_TIE = 0.02
# A model this quick spends its time on the runtime's overhead, and int8 is kept for its size.
_ONLY_OVERHEAD_MS = 1


def search(
    recipe: Recipe,
    passes: Sequence[Pass],
    context: Context,
    scorer: Scorer,
    batches: Sequence[Arrays],
    threads: int,
) -> tuple[Sequence[Pass], Search]:
    """Return the fastest passes that are predicted to meet the goals, and a record of the tuning.

    ``scorer`` and ``batches`` must hold none of the verdict's samples.
    """
    assert recipe.tune is not None
    started, notes = time.monotonic(), []
    trials = Trials(context, scorer, recipe.goals, threads, recipe.tune.minutes)
    # The goals decide here which layers stay in float.
    own = [item.quantizer.unchecked() if item.quantizer else item for item in passes]
    start = trials.attempt("the recipe's own passes", own, is_required=True)
    try:
        if schedules := token_schedules(trials, start) if recipe.tune.tokens else {}:
            if not start.is_accurate:
                start = search_layers(trials, start, _BUDGET_BEFORE_TOKENS)
            if start.is_accurate:
                search_tokens(trials, search_ranks(trials, start, _BUDGET_OF_RANKS), schedules)
        else:
            search_ranks(trials, search_layers(trials, start, 1), 1)
    except OutOfTime:
        notes.append("The time limit ended the search; run it again to go on from there.")
    if trials.unjudged:
        notes.append(f"It could not measure {listing(sorted(trials.unjudged))}.")
    timed = _timed(trials, trials.done, batches, recipe, threads)
    if not any(item.trial.meets and not item.is_slower_than_fp32 for item in timed):
        exact = [item for item in passes if not item.quantizer]
        fallback = trials.attempt("no quantization", exact, is_required=True)
        timed += _timed(trials, [fallback], batches, recipe, threads)

    if meeting := [item for item in timed if item.trial.meets]:
        fastest = max(item.speedup.value for item in meeting)
        finalists = [item for item in meeting if item.speedup.value >= (1 - _TIE) * fastest]
        opening = "is the fastest that is predicted to meet the goals"
    else:
        finalists, opening = timed, "is the safest, and none is predicted to meet all the goals"
    chosen = min((item.trial for item in finalists), key=lambda trial: trial.risk.budget_fraction)
    summary = (
        f"Of {len(trials.done)} candidates, “{chosen.name}” {opening}. The search saw "
        f"{scorer.data.sample_count} samples, and none that the verdict rests on."
    )
    return chosen.passes, Search(
        summary=" ".join([summary, *notes]),
        meets_goals=chosen.meets,
        loss_title=chosen.risk.title,
        budget=chosen.risk.budget,
        seconds=round(time.monotonic() - started, 1),
        candidates=[_candidate(item, chosen) for item in timed],
    )


@dataclass(frozen=True)
class _TimedTrial:
    trial: Trial
    speedup: Estimate
    milliseconds: float

    @property
    def is_slower_than_fp32(self) -> bool:
        return self.speedup.high < 1 and self.milliseconds > _ONLY_OVERHEAD_MS


def _timed(
    search: Trials, trials: list[Trial], batches: Sequence[Arrays], recipe: Recipe, threads: int
) -> list[_TimedTrial]:
    """Time the candidates in turn with the export, and hold them to the goals on time."""
    artifacts = [trials[0].artifacts[0], *(trial.artifacts[-1] for trial in trials)]
    sessions = [session_for(artifact.model_path, threads=threads) for artifact in artifacts]
    options = LatencyOptions(runs=recipe.latency.runs or _TIMED_RUNS, warmup=recipe.latency.warmup)
    times = time_in_turn(sessions, batches, options)
    reference, *others = summarize(times, sessions[0].settings.provider, batch_size(batches[0]))
    timed, goals = [], recipe.goals
    for trial, timing in zip(trials, others, strict=True):
        speedup, time_ms = timing.speedup, timing.p50_ms
        assert speedup
        is_fast = speedup.value >= (goals.min_speedup or 0)
        is_fast &= time_ms <= (goals.max_latency_ms or time_ms)
        is_fast &= search.is_within_cost_limits(trial, reference, timing)
        timed.append(_TimedTrial(replace(trial, fits=trial.fits and is_fast), speedup, time_ms))
    return timed


def _candidate(timed: _TimedTrial, chosen: Trial) -> Candidate:
    trial = timed.trial
    outcome: Literal["meets", "misses", "dropped"] = (
        "meets" if trial.meets else "dropped" if trial.is_dropped else "misses"
    )
    # Another goal may bind for this candidate; the plot has one axis, that of the chosen one's.
    is_alike = trial.risk.title == chosen.risk.title
    return Candidate(
        name=trial.name,
        outcome="chosen" if trial is chosen else outcome,
        speedup=timed.speedup,
        loss=trial.risk.loss
        if is_alike
        else min(trial.risk.budget_fraction * chosen.risk.budget, 1),
        kl=trial.kl,
        size_bytes=trial.artifacts[-1].size_bytes,
        n=trial.n,
        passes=plain_passes(trial.passes),
    )
