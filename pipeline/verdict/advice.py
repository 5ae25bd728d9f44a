"""Advice on which layers to keep in float. It is built and evaluated before it is given.

Keeping the noisiest layers in float can make a model worse, because it changes the scales of their
neighbours. So a ranking of the layers is only a source of candidates.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pipeline.core.redaction import clean_recipe
from pipeline.evaluate.metrics import ModelComparison
from pipeline.passes.base import Pass, find_quantizer, plain_passes
from pipeline.report.model import Diagnosis, Goal, StageLoss
from pipeline.verdict.diagnosis import as_step, loss_order, worst_layers
from pipeline.verdict.goals import is_missed


@dataclass(frozen=True)
class Performance:
    """How a finished model fares against fp32 on the evaluation data."""

    step: StageLoss
    missed: frozenset[str]
    """The names of the accuracy goals that it misses."""
    size_bytes: int

    @classmethod
    def of(
        cls, comparison: ModelComparison, goals: Sequence[Goal], size_bytes: int
    ) -> "Performance":
        missed = frozenset(goal.name for goal in goals if is_missed(goal))
        return cls(as_step("final", comparison), missed, size_bytes)

    def is_better_than(self, other: "Performance") -> bool:
        """Return whether it misses fewer goals, or the same ones with less loss and less noise."""
        if self.missed != other.missed:
            return self.missed < other.missed
        return (
            loss_order(self.step) < loss_order(other.step) and self.step.snr_db > other.step.snr_db
        )


def with_advice(
    diagnosis: Diagnosis,
    passes: Sequence[Pass],
    own: Performance,
    evaluate: Callable[[Sequence[Pass]], Performance],
) -> Diagnosis:
    """Add the best of a few changes to the passes, if ``evaluate`` finds it better than ``own``."""
    best, advised, tried = own, None, 0
    for candidate in _candidates(diagnosis, passes):
        outcome, tried = evaluate(candidate), tried + 1
        if outcome.is_better_than(best):
            best, advised = outcome, candidate
        if not best.missed:
            break
    if not tried:
        return diagnosis
    said = (
        _measured(own, best) if advised else "Keeping layers in float was tried, and did not help."
    )
    lines = _as_json(advised) if advised else None
    return diagnosis.model_copy(
        update={"summary": f"{diagnosis.summary} {said}", "passes_to_paste": lines}
    )


def _candidates(diagnosis: Diagnosis, passes: Sequence[Pass]) -> Iterator[list[Pass]]:
    """Yield the passes with the worst layers in float, and then with a stricter check."""
    found = find_quantizer(passes)
    if not found or found[1].name != diagnosis.cause or not (worst := worst_layers(diagnosis)):
        return
    index, quantizer = found
    kept = {layer.name: "float" for layer in worst}
    for changed in (quantizer.with_schemes(kept), quantizer.stricter()):
        if changed:
            yield [*passes[:index], changed, *passes[index + 1 :]]


def _measured(own: Performance, advised: Performance) -> str:
    before, after = own.step, advised.step
    changes = []
    if before.drop and after.drop:
        drops = (f"{100 * drop.value:z.2f}" for drop in (before.drop, after.drop))
        changes.append("the drop from {} to {} points".format(*drops))
    if before.agreement and after.agreement:
        changes.append(
            f"agreement from {before.agreement.value:.1%} to {after.agreement.value:.1%}"
        )
    changes.append(f"the output from {before.snr_db:.1f} to {after.snr_db:.1f} dB above its noise")
    changes.append(f"the size from {own.size_bytes / 1e6:.3g} to {advised.size_bytes / 1e6:.3g} MB")
    result = "still misses an accuracy goal" if advised.missed else "misses no accuracy goal"
    return (
        "The suggested passes were built and evaluated on the same samples, but not timed. They "
        f"take {', '.join(changes[:-1])}, and {changes[-1]}. That model {result}."
    )


def _as_json(passes: Sequence[Pass]) -> str:
    """Return the recipe's entry as JSON, which a YAML recipe takes too."""
    shown = clean_recipe({"passes": plain_passes(passes)})["passes"]
    lines = (json.dumps(item, default=repr) for item in shown)
    return '"passes": [\n  ' + ",\n  ".join(lines) + "\n]"
