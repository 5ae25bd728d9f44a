"""Tuning: finding the passes that give the fastest model within the goals."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.latency import models_to_time, summarize, time_in_turn, varying
from pipeline.evaluate.options import LatencyOptions
from pipeline.passes.base import Pass, plain_passes, to_train
from pipeline.recipe.schema import Recipe
from pipeline.report.model import Candidate, Search
from pipeline.sessions import session_for
from pipeline.tune.layers import search_layers
from pipeline.tune.looks import search_looks
from pipeline.tune.ranks import search_ranks
from pipeline.tune.tokens import search_tokens, token_schedules
from pipeline.tune.training import distill_near_miss, search_pruning
from pipeline.tune.trials import Benches, OutOfTime, Trial, Trials
from pipeline.verdict.advice import if_only_answers_matter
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

BatchesToTime = Callable[[bool], Sequence[Arrays]]
"""Gives the batches for a model that varies in work, or for one that does not."""


def search(
    recipe: Recipe,
    passes: Sequence[Pass],
    benches: Benches,
    batches: BatchesToTime,
    threads: int,
) -> tuple[Sequence[Pass], Search]:
    """Return the fastest passes that are predicted to meet the goals, and a record of the tuning.

    ``benches`` and ``batches`` must hold none of the verdict's samples.
    """
    assert recipe.tune is not None
    started, notes = time.monotonic(), []
    trials = Trials(benches, recipe.goals, threads, recipe.tune.minutes)
    # The goals decide here which layers stay in float.
    own = [item.quantizer.unchecked() if item.quantizer else item for item in passes]
    start = trials.attempt("the recipe's own passes", own, is_required=True)
    # Synthetic samples do not show what a model needs for real ones.
    is_real = recipe.data.made_up is None
    may_train = recipe.tune.training and is_real and not to_train(own)
    try:
        if schedules := token_schedules(trials, start) if recipe.tune.tokens else {}:
            if not start.is_accurate:
                start = search_layers(trials, start, _BUDGET_BEFORE_TOKENS)
            if start.is_accurate:
                search_tokens(trials, search_ranks(trials, start, _BUDGET_OF_RANKS), schedules)
        else:
            # Pruning buys far more speed than the steps after it, so it gets the time first.
            if may_train:
                search_pruning(trials, start)
            search_ranks(trials, search_layers(trials, start, 1), 1)
            if recipe.tune.first_look and is_real:
                search_looks(trials, start, recipe.goals.max_drop)
        if may_train:
            distill_near_miss(trials)
    except OutOfTime:
        notes.append("The time limit ended the search; run it again to go on from there.")
    if trials.unjudged:
        notes.append(f"It could not measure {listing(sorted(trials.unjudged))}.")
    timed = []
    # Those that vary in work take many more runs, which the others are spared.
    for varies in (False, True):
        if some := [x for x in trials.done if x.artifacts[-1].varies_in_work == varies]:
            timed += _timed(trials, some, batches, recipe, threads)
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
    notes += _held_back(timed, chosen)
    summary = (
        f"Of {len(trials.done)} candidates, “{chosen.name}” {opening}. The search saw "
        f"{chosen.n} samples, and none that the verdict rests on."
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
    search: Trials, trials: list[Trial], to_time: BatchesToTime, recipe: Recipe, threads: int
) -> list[_TimedTrial]:
    """Time the candidates in turn with the export, and hold them to the goals on time."""
    artifacts = [trials[0].artifacts[0], *(trial.artifacts[-1] for trial in trials)]
    sessions = [session_for(path, threads=threads) for _, path in models_to_time(artifacts)]
    batches = to_time(bool(varied := varying(artifacts)))
    options = LatencyOptions(runs=recipe.latency.runs or _TIMED_RUNS, warmup=recipe.latency.warmup)
    times = time_in_turn(sessions, batches, options, bool(varied))
    provider = sessions[0].settings.provider
    reference, *others = summarize(times, provider, batch_size(batches[0]), varied)
    timed, goals = [], recipe.goals
    for trial, timing in zip(trials, others, strict=True):
        speedup, time_ms = timing.speedup, (timing.worst_case or timing).p50_ms
        assert speedup
        is_fast = speedup.value >= (goals.min_speedup or 0)
        is_fast &= time_ms <= (goals.max_latency_ms or time_ms)
        is_fast &= search.is_within_cost_limits(trial, reference, timing)
        timed.append(_TimedTrial(replace(trial, fits=trial.fits and is_fast), speedup, time_ms))
    return timed


def _held_back(timed: Sequence[_TimedTrial], chosen: Trial) -> list[str]:
    """Name the faster candidates that keep the answers, and move only the scores too far."""
    speed = next(item.speedup.value for item in timed if item.trial is chosen)
    return [
        f"“{trial.name}” is {item.speedup.value:.2f}× as fast as fp32. "
        + if_only_answers_matter(trial.output_error)
        for item in timed
        if (trial := item.trial).risk.is_output_error and item.speedup.value > speed
        if trial.artifacts[-1].result.expected_drop is not None
    ]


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
