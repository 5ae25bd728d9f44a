"""Passes that lose less than a run's own. They are built and evaluated before they are offered.

Keeping the noisiest layers in float can make a model worse, because it changes the scales of their
neighbours. So a ranking of the layers is only a source of candidates.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil

from pipeline.core.artifact import PassResult
from pipeline.core.redaction import clean_recipe
from pipeline.evaluate.metrics import ModelComparison
from pipeline.passes.base import Pass, plain_passes
from pipeline.recipe.goals import Goals
from pipeline.report.model import Diagnosis, Goal, StageLoss
from pipeline.verdict.diagnosis import as_step, loss_order, worst_layers
from pipeline.verdict.goals import is_missed
from pipeline.verdict.outputs import ERROR_GOAL

# A limit has to be above the top of an error's interval, on other samples too.
_ROOM = 1.2
_SIZE_GOAL = "max_size_mb"


@dataclass(frozen=True)
class Performance:
    """How a finished model fares against fp32 on the evaluation data."""

    step: StageLoss
    missed: frozenset[str]
    """The names of the goals on accuracy and size that it misses."""
    size_bytes: int

    @classmethod
    def of(
        cls, comparison: ModelComparison, accuracy: Sequence[Goal], size_bytes: int, goals: Goals
    ) -> "Performance":
        missed = {goal.name for goal in accuracy if is_missed(goal)}
        if goals.max_size_mb and size_bytes > goals.max_size_mb * 1e6:
            missed.add(_SIZE_GOAL)
        return cls(as_step("final", comparison), frozenset(missed), size_bytes)

    @property
    def is_accurate(self) -> bool:
        return self.missed <= {_SIZE_GOAL}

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
    result: PassResult,
    own: Performance,
    evaluate: Callable[[Sequence[Pass]], Performance],
) -> Diagnosis:
    """Add the best of a few changes to the passes, if ``evaluate`` finds it better than ``own``.

    ``result`` is that of the pass which lost most.
    """
    best, advised, tried = own, None, 0
    for candidate in _candidates(diagnosis, passes, result):
        outcome, tried = evaluate(candidate), tried + 1
        if outcome.is_better_than(best):
            best, advised = outcome, candidate
        if outcome.is_accurate:
            break
    if not tried:
        return diagnosis
    said = _measured(own, best) if advised else "Gentler passes were tried, and did not help."
    if own.missed == {ERROR_GOAL} and result.expected_drop is not None:
        said = f"{if_only_answers_matter(own.step.output_error)} {said}"
    lines = _as_json(advised) if advised else None
    return diagnosis.model_copy(
        update={"summary": f"{diagnosis.summary} {said}", "passes_to_paste": lines}
    )


def if_only_answers_matter(output_error: float) -> str:
    """Say how to accept a model that keeps the answers, and moves the scores too far."""
    return (
        "It changes the scores by more than the outputs' limit allows. If only the best classes "
        f"matter, set goals.{ERROR_GOAL} to {5 * ceil(20 * _ROOM * output_error)}."
    )


def _candidates(
    diagnosis: Diagnosis, passes: Sequence[Pass], result: PassResult
) -> Iterator[list[Pass]]:
    """Yield the passes with gentler forms of the one that lost most, and at last without it."""
    places = [index for index, item in enumerate(passes) if item.name == diagnosis.cause]
    # A name that is listed twice does not say which of the two it was.
    if len(places) != 1 or (cause := passes[places[0]]).comes_first:
        return
    forms = list(cause.gentler(result))
    if cause.quantizer and (worst := worst_layers(diagnosis)):
        forms.insert(0, cause.quantizer.with_schemes({layer.name: "float" for layer in worst}))
    before, after = passes[: places[0]], passes[places[0] + 1 :]
    yield from ([*before, form, *after] for form in forms)
    # What was there to mend it goes with it.
    yield [*before, *(item for item in after if not item.trains_weights)]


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
    result = "misses no accuracy goal" if advised.is_accurate else "still misses an accuracy goal"
    return (
        "The suggested passes were built and evaluated on the same samples, but not timed. They "
        f"take {', '.join(changes[:-1])}, and {changes[-1]}. That model {result}."
    )


def _as_json(passes: Sequence[Pass]) -> str:
    """Return the recipe's entry as JSON, which a YAML recipe takes too."""
    shown = clean_recipe({"passes": plain_passes(passes)})["passes"]
    lines = (json.dumps(item, default=repr) for item in shown)
    return '"passes": [\n  ' + ",\n  ".join(lines) + "\n]"
