"""Predicting, from a few hundred samples, whether a candidate will meet the goals.

A drop measured on so few samples is off by about a point, and a search that ranked by it would pick
the luckiest candidate. A classifier's divergence from fp32 is far steadier, and its drop is roughly
proportional to that. The measured drop overrules it only where it is higher beyond its own noise.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.core.signature import Signature
from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.metrics import Comparison
from pipeline.recipe.goals import Goals
from pipeline.verdict.accuracy import fidelity_goals, judge_outputs
from pipeline.verdict.goals import complement
from pipeline.verdict.outputs import strain

# ViT-base loses up to about 0.3 for each unit of KL, and its training images, which a calibration
# split usually holds, show 0.7 of the KL that unseen ones do.
_DROP_PER_KL = 0.4
_EXACT_DB = 80
_OUTPUTS = "Output error, % of its limit"


@dataclass(frozen=True)
class Risk:
    title: str
    loss: float
    budget: float
    strain: float
    """The largest share of any accuracy goal's allowance that the candidate is expected to use."""
    least_strain: float
    """The same, if its samples were as unlucky as the intervals allow."""


def assess(comparison: Comparison, goals: Goals, model: Signature, is_trained: bool) -> Risk:
    """Titled after the goal that is strained most."""
    found = list(_losses(comparison, goals, model, is_trained))
    title, loss, _, budget = max(found, key=lambda item: item[1] / max(item[3], 1e-9))
    if comparison.broken_samples or any(output.broken for output in comparison.outputs):
        return Risk(title, 1, budget / 100, float("inf"), float("inf"))
    # An unchanged output meets any goal, however few the samples.
    if comparison.final["snr_db"].value > _EXACT_DB and title != _OUTPUTS:
        return Risk(title, 0, budget / 100, 0, 0)
    least = max(100 * low / max(allowed, 1e-9) for _, _, low, allowed in found)
    return Risk(title, loss, budget / 100, 100 * loss / max(budget, 1e-9), least)


def _losses(
    comparison: Comparison, goals: Goals, model: Signature, is_trained: bool
) -> Iterator[tuple[str, float, float, float]]:
    """For each goal: a title, the expected loss, its lower bound, and the goal in percent."""
    metrics, drop = comparison.final, comparison.drop
    if drop and (kl := metrics.get("kl")):
        loss = max(_DROP_PER_KL * kl.value, (drop.value + drop.low) / 2)
        yield "Predicted drop, points", loss, max(_DROP_PER_KL * kl.low, drop.low), goals.max_drop
    elif drop:
        yield "Predicted drop, points", *_cautious(drop), goals.max_drop
    else:
        for name in fidelity_goals(comparison, goals, model, is_trained):
            if name not in metrics:
                continue
            title = "Changed, %" if name == "agreement" else "1 − cosine, %"
            yield title, *_cautious(complement(metrics[name])), 100 - getattr(goals, f"min_{name}")
    if kept := metrics.get("neighbours"):
        yield "Neighbours lost, %", *_cautious(complement(kept)), 100 - goals.min_neighbours
    for output in judge_outputs(comparison, goals):
        if output.goal.measured and output.goal.limit:
            used = strain(output.goal)
            yield _OUTPUTS, used, used / 2, 100
    if "agreement" in metrics and goals.max_disagreement is not None:
        yield "Changed, %", *_cautious(complement(metrics["agreement"])), goals.max_disagreement


def _cautious(loss: Estimate) -> tuple[float, float]:
    """About one standard error above the measured value, and the interval's lower end."""
    return loss.value + (loss.value - max(loss.low, min(loss.value, 0))) / 2, loss.low
