"""The verdict on a generating model's long prompts and late positions.

The usual samples have shown how much noise the model has, and its goals say whether that is too
much. So a place is wrong where it is much worse than those samples, and beyond the usual limits.
"""

import math
from collections.abc import Iterator, Sequence

from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.output_fidelity import OutputFidelity
from pipeline.evaluate.runners.base import LengthError
from pipeline.recipe.goals import Goals
from pipeline.report.model import Goal
from pipeline.verdict.goals import Quantity, failed, judge, unjudged
from pipeline.verdict.outputs import ERROR_GOAL, KL_LIMIT, USUAL_LIMIT

_WHERE = "long texts"
_TIMES_USUAL_ERROR, _TIMES_USUAL_KL = 3, 5
# A place that is that much noisier may cost only as much as 1% of perplexity does.
_KL_IF_NOISIER = 0.01
# Logits that were set to zero are 100% off, and must show however noisy the model is.
_MOST_ERROR = 80
_PERCENT, _PLAIN = Quantity("%", 100, None, style=".1f"), Quantity("", 1, None, style=".2g")


def judge_lengths(places: Sequence[LengthError], usual: OutputFidelity, goals: Goals) -> Goal:
    """Return the goal of the place that uses the most of its allowance."""
    if broken := [place.name for place in places if math.isnan(place.error)]:
        summary = f"The final model fails, or gives NaN or infinity, on {broken[0]}."
        return failed(unjudged(ERROR_GOAL, 0, "", _WHERE), summary)
    judged = (goal for place in places for goal in _goals(place, usual, goals))
    worst = max(judged, key=lambda goal: goal.measured.value / goal.limit if goal.measured else 0)
    return worst.model_copy(update={"where": _WHERE})


def _goals(place: LengthError, usual: OutputFidelity, goals: Goals) -> Iterator[Goal]:
    least = goals.max_output_error or USUAL_LIMIT
    usual_error = 100 * usual.error.overall.value if usual.error else 0
    usual_kl = usual.kl.value if usual.kl else 0
    # The mean of few tokens varies more, and KL far more than the error.
    doubt = place.count**-0.5
    error = min(max(least, _TIMES_USUAL_ERROR * usual_error) * (1 + doubt / 2), _MOST_ERROR)
    # KL also rises where the model is merely less sure. The error shows whether it is noisier.
    is_noisier = 100 * place.error > _TIMES_USUAL_ERROR * usual_error * (1 + doubt / 2)
    kl = (_KL_IF_NOISIER if is_noisier else KL_LIMIT) * (least / USUAL_LIMIT) ** 2
    kl = max(kl, _TIMES_USUAL_KL * usual_kl) * (1 + 3 * doubt)
    for title, value, limit, unit in (
        ("error", place.error, max(error, least), _PERCENT),
        ("KL", place.kl, kl, _PLAIN),
    ):
        opening = f"Among long texts, the {title} is worst on {place.name}"
        measured = Estimate.exact(value, place.count)
        yield judge(ERROR_GOAL, float(f"{limit:.2g}"), opening, measured, unit)
