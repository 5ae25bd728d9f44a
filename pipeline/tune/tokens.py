"""Choosing how many tokens each block of a vision transformer keeps.

The pass proposes the best schedule for each share of the model's work. The search looks for the
least share that is accurate enough, taking the logarithm of the loss to be linear in the share.
"""

from pathlib import Path

import numpy as np

from pipeline.core.cache import read_json, write_json
from pipeline.passes.base import Pass
from pipeline.passes.reduce_tokens import ReduceTokens
from pipeline.passes.reduce_tokens.schedule import propose_schedules
from pipeline.tune.trials import Trial, Trials

_SHARES = [share / 100 for share in range(30, 98, 2)]
_FIRST_SHARE = 0.64
# ViT-base's loss doubles for about every tenth of the work that is taken away.
_SLOPE = -7.0
_AIM = 0.95
_MOST_SECONDS, _TIME_SHARE = 150, 0.15


def token_schedules(trials: Trials, start: Trial) -> dict[float, tuple[int, ...]]:
    """Return how many tokens each block keeps, for each share of the model's work.

    There are none if the model is no vision transformer, or if the recipe has a schedule.
    """
    if any(item.merges_tokens for item in start.passes):
        return {}
    parent = start.artifacts[start.quantizer[0] - 1]
    data = trials.context.calibration or trials.scorer.data

    def build(folder: Path) -> None:
        trials.require_time()
        seconds = min(_MOST_SECONDS, _TIME_SHARE * trials.seconds_left)
        proposed = propose_schedules(parent.model_path, data, _SHARES, seconds)
        write_json(folder / "keep.json", proposed)

    key = [parent.key, data.fingerprint, _SHARES]
    schedules = read_json(trials.context.cache.entry("schedules", key, build) / "keep.json")
    return dict(zip(_SHARES, map(tuple, schedules), strict=False))


def search_tokens(trials: Trials, start: Trial, schedules: dict[float, tuple[int, ...]]) -> None:
    def passes(share: float) -> list[Pass]:
        before, after = start.passes[: start.quantizer[0]], start.passes[start.quantizer[0] :]
        return [*before, ReduceTokens(keep=schedules[share]), *after]

    log_fractions: dict[float, float] = {}
    guess, open_shares = _FIRST_SHARE, list(schedules)
    while open_shares:
        open_shares.sort(key=lambda share: abs(share - guess))
        trials.build_ahead(map(passes, open_shares))
        share = open_shares[0]
        trial = trials.attempt(f"tokens for {share:.0%} of the work", passes(share))
        open_shares = [s for s in open_shares if (s < share if trial.is_accurate else s > share)]
        log_fractions[share] = float(np.log(np.clip(trial.risk.budget_fraction, 1e-3, 1e3)))
        guess = _crossing(log_fractions)


def _crossing(log_fractions: dict[float, float]) -> float:
    """Return the share at which the line through the two nearest results meets the budget."""
    near, *others = sorted(log_fractions, key=lambda share: abs(log_fractions[share]))
    slope = (
        (log_fractions[others[0]] - log_fractions[near]) / (others[0] - near) if others else _SLOPE
    )
    return near + (np.log(_AIM) - log_fractions[near]) / min(slope, _SLOPE / 4)
