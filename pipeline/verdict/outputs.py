"""The verdict on each output, from its fidelity to fp32's."""

from collections.abc import Iterator

from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.output_fidelity import OutputFidelity
from pipeline.recipe.goals import Goals
from pipeline.report.model import Goal
from pipeline.verdict import goals as judging
from pipeline.verdict.goals import Quantity, badness, failed, judge, unjudged

ERROR_GOAL, AGREEMENT_GOAL = "max_output_error", "min_agreement"
FEWEST_SAMPLES = 30

# In percent. Quantities are used as they are, and scores and embeddings only to rank by.
_LIMITS = {"values": 10, "boxes": 10, "unknown": 15, "label_scores": 15, "embedding": 25}
USUAL_LIMIT = 20
# One channel or a few samples may be this many times as far off, up to a cap that still shows one
# which was set to zero.
_CHANNEL, _CHANNEL_CAP, _SAMPLES, _SAMPLES_CAP = 3, 60, 4, 80
KL_LIMIT = 0.05
# Where labels judge the noise, the limit only has to see what the metric cannot.
_WITH_LABELS = 1.5
# mAP ignores a change from one wrong detection to another, which predict still shows.
_DETECTIONS_WITH_LABELS = 2
# With the margin below, an error of three quarters fails whatever drop the recipe allows.
_WIDEST = 50
# For each field of ``DetectionErrors``, its title and its limit.
_DETECTION_LIMITS = {
    "count": ("Change in the number of detections", 5),
    "score": ("Mean change in the scores of detections", 10),
    "overlap": ("Mean loss of overlap of the boxes", 10),
    "bias": ("Common shift or stretch of the boxes", 2),
}
# The default limits are rules of thumb, so a model this near them is left undecided.
_UNDECIDED = 1.5
_PERCENT, _EXACT_PERCENT = Quantity("%", 100, style=".1f"), Quantity("%", 100, None, style=".1f")
_KL = Quantity("", style=".2g")


def judge_output(
    output: OutputFidelity,
    goals: Goals,
    drop: Estimate | None = None,
    against: str = "",
    doubt: str | None = None,
) -> Goal:
    """Judge one output, and return its worst goal.

    ``drop`` is the loss in the metric that this output is scored by, if there is one.
    """
    name = output.name
    if output.unjudged:
        summary = f"Output {name!r} was not judged: {output.unjudged}."
        goal = unjudged(ERROR_GOAL, 0, summary, name)
    elif output.agreement:
        goal = _judge_agreement(output, _least_agreement(output, goals, drop), against, doubt)
        goal = max([goal, *_detection_goals(output, goals, drop, doubt)], key=badness)
    else:
        goal = max(
            _error_goals(output, goals, drop, against, doubt),
            key=lambda g: (badness(g), budget_fraction(g)),
        )
    if output.broken:
        wrong = "NaN or infinite, or has lost a mask or a range that fp32's has,"
        return failed(goal, f"Output {name!r} is {wrong} on {output.broken} samples.")
    return failed(goal, f"Output {name!r} {output.skew}.") if output.skew else goal


def budget_fraction(goal: Goal) -> float:
    """Return the share of its allowance that an output's goal uses, in proportion to the noise."""
    value = goal.measured.value if goal.measured else 0
    if goal.name == AGREEMENT_GOAL:
        return (1 - value) / max(1 - goal.limit, 1e-9)
    return (value / max(goal.limit, 1e-9)) ** (1 if goal.is_kl else 2)


def _least_agreement(output: OutputFidelity, goals: Goals, drop: Estimate | None) -> float:
    """Return the agreement to ask for. With labels, only a detector is held to any."""
    if not (drop and output.detections):
        return 0 if drop else goals.min_agreement
    allowed = _DETECTIONS_WITH_LABELS * (100 - goals.min_agreement) * _stretch(goals, drop) ** 2
    return max(round(100 - allowed, 1), 0)


def _judge_agreement(
    output: OutputFidelity, wanted: float, against: str, doubt: str | None
) -> Goal:
    assert output.agreement
    name, title = output.name, f"Agreement of output {output.name!r}{against}"
    title = f"{output.changes}. Agreement of detections" if output.changes else title
    goal = judge(AGREEMENT_GOAL, wanted, title, output.agreement, judging.SHARE, doubt=doubt)
    return goal.model_copy(update={"where": name})


def _error_goals(
    output: OutputFidelity, goals: Goals, drop: Estimate | None, against: str, doubt: str | None
) -> Iterator[Goal]:
    assert output.error
    is_one_chance = output.role == "probabilities" and not output.is_distribution
    error, usual = (
        output.error,
        _LIMITS.get("label_scores" if is_one_chance else output.role, USUAL_LIMIT),
    )
    stretch = _stretch(goals, drop)
    is_ranked = output.is_distribution or output.role in (
        "class_scores",
        "token_scores",
        "pixel_scores",
        "embedding",
    )
    overall = min(stretch * (_WITH_LABELS if drop and is_ranked else 1), _WIDEST / usual)
    if goals.max_output_error is not None:
        stretch = overall = goals.max_output_error / usual
    what = f"output {output.name!r}{against}"
    channel, samples = min(_CHANNEL * usual, _CHANNEL_CAP), min(_SAMPLES * usual, _SAMPLES_CAP)

    def judged(title: str, measured: Estimate, limit: float, unit: Quantity) -> Goal:
        goal = judge(ERROR_GOAL, float(f"{limit:.3g}"), title, measured, unit, doubt=doubt)
        goal = goal.model_copy(update={"where": output.name, "is_kl": unit is _KL})
        return _with_margin(goal, goals)

    yield judged(f"Error of {what}", error.overall, usual * overall, _PERCENT)
    for title, value, limit in (
        (f"Error in the worst channel or place of {what}", error.worst_channel, channel),
        (f"Error on the worst samples of {what}", error.worst_samples, samples),
    ):
        yield judged(title, Estimate.exact(value), limit * stretch, _EXACT_PERCENT)
    if output.kl:
        yield judged(f"KL of {what}", output.kl, KL_LIMIT * overall**2, _KL)


def _detection_goals(
    output: OutputFidelity, goals: Goals, drop: Estimate | None, doubt: str | None
) -> Iterator[Goal]:
    stretch = _stretch(goals, drop)
    if goals.max_output_error is not None:
        stretch = goals.max_output_error / _LIMITS["boxes"]
    for field, measured in output.detection_errors or ():
        title, usual = _DETECTION_LIMITS[field]
        limit = float(f"{usual * stretch:.3g}")
        goal = judge(ERROR_GOAL, limit, title, measured, _PERCENT, doubt=doubt)
        yield _with_margin(goal, goals).model_copy(update={"where": output.name})


def _stretch(goals: Goals, drop: Estimate | None) -> float:
    """Widen the limits for noise whose cost the recipe accepts. A drop grows with its square."""
    points = 100 * drop.value if drop else 0
    return max(points, 1) ** 0.5 if points <= goals.max_drop else 1


def _with_margin(goal: Goal, goals: Goals) -> Goal:
    """Leave a model undecided that only just misses a default limit."""
    margin = _UNDECIDED**2 if goal.is_kl else _UNDECIDED
    is_near = goal.measured and goal.measured.low <= goal.limit * margin
    if goal.verdict != "fail" or not is_near or goals.max_output_error is not None:
        return goal
    advice = f"Check that it is near enough for your use, and then set goals.{ERROR_GOAL}."
    summary = f"{goal.summary} {advice}"
    return goal.model_copy(update={"verdict": "inconclusive", "summary": summary})


def too_few(count: int) -> str | None:
    """Say that the samples are too few to pass a model, if they are.

    An interval of resampled or continuous values is narrow however little has been seen.
    """
    text = f"{count} different samples are too few to pass a model; it takes {FEWEST_SAMPLES}."
    return text if count < FEWEST_SAMPLES else None
