"""Predicting, from a few hundred samples, whether a candidate will meet the goals.

A drop measured on so few samples is off by about a point, and a search that ranked by it would pick
the luckiest candidate. A classifier's divergence from fp32 is far steadier, and its drop is roughly
proportional to that. The measured drop overrules it only where it is higher beyond its own noise.

The factor is the model's own. If fp32's probabilities ``p`` are right, answering ``j`` in place of
``i`` loses ``pᵢ − pⱼ``. So noise is added to fp32's logits, and that loss is divided by its KL.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np
from scipy.special import log_softmax

from pipeline.evaluate.distance import kl_terms, log_probabilities
from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.metrics import ModelComparison
from pipeline.recipe.goals import Goals
from pipeline.report.model import Goal
from pipeline.tasks import TASKS
from pipeline.verdict.accuracy import fidelity_goals, judge_outputs
from pipeline.verdict.goals import complement, limit_sign
from pipeline.verdict.outputs import budget_fraction
from pipeline_runtime.signature import Signature

# The factor of a calibrated model with two classes, under little noise. More classes lower it.
MOST_DROP_PER_KL = 0.5
# A calibration split usually holds training samples, which flatter a model.
_UNSEEN = 1.25
_NOISE, _DRAWS = 0.5, 64
_EXACT_DB = 80


@dataclass(frozen=True)
class _Loss:
    """What a candidate is expected to lose on one goal."""

    title: str
    expected: float
    least: float
    allowed_percent: float
    is_share_of_limit: bool = False
    """Whether it counts in shares of a limit, which even an unchanged model may miss."""
    is_of_output: bool = False

    @classmethod
    def of_a_limit(cls, name: str, expected: float, least: float) -> "_Loss":
        return cls(f"{name}, % of its limit", expected, least, 100, is_share_of_limit=True)

    def fraction(self, loss: float) -> float:
        """Return the fraction of the goal's allowance that this much loss uses."""
        return 100 * loss / max(self.allowed_percent, 1e-9)


@dataclass(frozen=True)
class Risk:
    title: str
    loss: float
    budget: float
    budget_fraction: float
    """The largest share of any accuracy goal's allowance that the candidate is expected to use."""
    least_fraction: float
    """The same, if its samples were as unlucky as the intervals allow."""
    steady_fraction: float
    """The same, by a classifier's divergence alone. Two changed answers by chance can be a quarter
    of the budget, so this decides which candidate to build on."""
    is_output_error: bool = False
    """Whether the outputs' error is beyond its limit, and nothing else is."""

    def times(self, margin: float) -> "Risk":
        """Return the risk of a candidate that may lose this many times what its samples show."""
        names = "loss", "budget_fraction", "least_fraction", "steady_fraction"
        scaled: dict[str, Any] = {name: margin * getattr(self, name) for name in names}
        return replace(self, **scaled)


def drop_from_kl(kl: float, factor: float) -> float:
    """Return the drop to expect on unseen samples. ``factor`` is the model's ``drop_per_kl``."""
    return _UNSEEN * factor * kl


def drop_per_kl(scores: np.ndarray) -> float:
    """Estimate the accuracy lost for each unit of KL, from fp32's ``[samples, classes]`` scores."""
    log_p, random = log_probabilities(scores), np.random.default_rng(0)
    p, lost, divergence = np.exp(log_p), 0.0, 0.0
    for _ in range(_DRAWS):
        log_q = log_softmax(log_p + random.normal(0, _NOISE, p.shape), axis=1)
        lost += (p.max(axis=1) - p[np.arange(len(p)), log_q.argmax(axis=1)]).sum()
        divergence += kl_terms(log_p, log_q).sum()
    # Samples that hold no near tie say nothing of those that do.
    return min(lost / divergence, MOST_DROP_PER_KL) if lost > 1 else MOST_DROP_PER_KL


def assess(
    comparison: ModelComparison,
    goals: Goals,
    model: Signature,
    is_trained: bool,
    factor: float = MOST_DROP_PER_KL,
    limits: Sequence[tuple[Goal, Goal]] = (),
    predicted: float | None = None,
) -> Risk:
    """Predict how much of its budget a candidate uses, on the goal where it uses most.

    ``limits`` pairs each of fp32's goals on a limit with the candidate's. ``predicted`` is a
    classifier's drop, where something else than its KL has to say it.
    """
    shares = [used for pair in limits if (used := _share_of_limit(*pair))]
    is_predicted = comparison.drop and "kl" in comparison.final
    without_drop = replace(comparison, drop=Estimate.exact(0)) if is_predicted else comparison
    found, steady = (
        [*_losses(x, goals, model, is_trained, factor, predicted), *shares]
        for x in (comparison, without_drop)
    )
    worst = max(found, key=_expected_fraction)
    title, budget = worst.title, worst.allowed_percent / 100
    is_nan = any(goal.verdict == "fail" and not goal.measured for _, goal in limits)
    if is_nan or comparison.broken_samples or any(output.broken for output in comparison.outputs):
        return Risk(title, 1, budget, inf, inf, inf)
    # An unchanged output meets any goal, however few the samples.
    if comparison.final["snr_db"].value > _EXACT_DB and not worst.is_share_of_limit:
        return Risk(title, 0, budget, 0, 0, 0)
    least = max(loss.fraction(loss.least) for loss in found)
    steadiest = max(map(_expected_fraction, steady))
    is_output_error = {loss.is_of_output for loss in found if _expected_fraction(loss) > 1} == {
        True
    }
    fractions = _expected_fraction(worst), least, steadiest
    return Risk(title, worst.expected, budget, *fractions, is_output_error)


def _expected_fraction(loss: _Loss) -> float:
    return loss.fraction(loss.expected)


def _losses(
    comparison: ModelComparison,
    goals: Goals,
    model: Signature,
    is_trained: bool,
    factor: float,
    predicted: float | None,
) -> Iterator[_Loss]:
    metrics, drop = comparison.final, comparison.drop
    if drop and (kl := metrics.get("kl")):
        by_kl = drop_from_kl(kl.value, factor), drop_from_kl(kl.low, factor)
        likely, least = by_kl if predicted is None else (predicted, 0)
        loss = max(likely, (drop.value + drop.low) / 2)
        yield _Loss("Predicted drop, points", loss, max(least, drop.low), goals.max_drop)
    elif drop:
        yield _Loss("Predicted drop, points", *_cautious(drop), goals.max_drop)
    unlabelled = fidelity_goals(comparison, goals, model, is_trained)
    # Labels do not show whether an embedder's vectors still fit an index of fp32's.
    is_embedder = TASKS[model.task].role == "embedding"
    for name in ["cosine"] * is_embedder if drop else unlabelled:
        if name in metrics:
            title = "Changed, %" if name == "agreement" else "1 − cosine, %"
            allowed = 100 - getattr(goals, f"min_{name}")
            yield _Loss(title, *_cautious(complement(metrics[name])), allowed)
    if kept := metrics.get("neighbours"):
        yield _Loss("Neighbours lost, %", *_cautious(complement(kept)), 100 - goals.min_neighbours)
    for output in judge_outputs(comparison, goals):
        if output.goal.measured and output.goal.limit:
            used = budget_fraction(output.goal)
            yield replace(_Loss.of_a_limit("Output error", used, used / 2), is_of_output=True)
    if "agreement" in metrics and goals.max_disagreement is not None:
        yield _Loss(
            "Changed, %", *_cautious(complement(metrics["agreement"])), goals.max_disagreement
        )


def _share_of_limit(exact: Goal, goal: Goal) -> _Loss | None:
    """Return how much of the way from fp32's value to the limit the candidate has gone."""
    if not (exact.measured and goal.measured):
        return None
    sign, start = limit_sign(goal.name), exact.measured.value
    room = sign * (goal.limit - start)
    low, value, high = sorted(
        sign * (x - start) for x in (goal.measured.low, goal.measured.value, goal.measured.high)
    )
    # Where fp32 itself is at or past the limit, a point of the metric stands for the allowance.
    unit, offset = (room, 0) if room > 0 else (0.01, 1 - room / 0.01)
    loss, least = _cautious(Estimate(value=value, low=low, high=high, n=goal.measured.n))
    return _Loss.of_a_limit(goal.name, loss / unit + offset, least / unit + offset)


def _cautious(loss: Estimate) -> tuple[float, float]:
    """Return a loss about one standard error above the measured one, and its lower bound."""
    return loss.value + (loss.value - max(loss.low, min(loss.value, 0))) / 2, loss.low
