"""A comparison's goals on accuracy."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.evaluate.intervals import Estimate, difference
from pipeline.evaluate.metrics import as_loss, measure_drop
from pipeline.evaluate.output_fidelity import compare_sketches
from pipeline.recipe.goals import Goals
from pipeline.report.model import Goal, limit_sign
from pipeline.verdict import goals as judging
from pipeline.verdict.accuracy import judge_disagreement
from pipeline.verdict.baseline.changes import has_changed_build, weight_changes
from pipeline.verdict.baseline.pairing import Pairing
from pipeline.verdict.goals import badness, failed, is_missed, judge, unjudged
from pipeline.verdict.limits import judge_between_runs, metric_of
from pipeline.verdict.outputs import ERROR_GOAL, judge_output

# A few shared samples can stand for a small set, but not for a large one.
_FEWEST_SHARED, _FEWEST_IDENTICAL = 30, 10
_VALUES_LIMIT = 10
# An older report has a first output of these roles, as predictions or as a direction.
_KEPT_BEFORE = ("class_scores", "token_scores", "embedding")


def judge_accuracy(pairing: Pairing, goals: Goals) -> list[Goal]:
    shared, sizes = len(pairing.indices), pairing.sizes
    doubt, covers_a_run = None, not shared or 2 * shared >= sizes[0]
    if shared and shared < min(_FEWEST_SHARED, sizes[-1] / 2):
        doubt = f"the runs share only {shared} of {sizes[-1]} samples, which is too few to tell."
    elif pairing.is_identical and covers_a_run:
        summary = "The model is the same, and so is its result on every shared sample."
        same = Estimate.exact(0, shared or pairing.new.data.evaluation.n)
        limit = goals.max_drop / 100
        return [Goal(name="max_drop", limit=limit, measured=same, verdict="pass", summary=summary)]
    elif pairing.old.data.fallback or pairing.new.data.fallback:
        doubt = "the built-in sample cannot pass a model."
    elif 0 < shared < _FEWEST_IDENTICAL:
        doubt = f"{shared} samples are too few to tell."
    doubt = doubt or _guessing(pairing)
    judged = list(_task_goals(pairing, goals, doubt))
    has_predictions = pairing.agreement(pairing.finals) is not None
    if not doubt and covers_a_run and has_predictions and pairing.has_same_results:
        summary = f"All {shared} predictions are the same as the old run's."
        settled = {"verdict": "pass", "summary": summary, "samples_needed": None}
        judged = [
            goal.model_copy(update=settled) if goal.measured and goal.name != "min_cosine" else goal
            for goal in judged
        ]
    for goal in _output_goals(pairing, goals, doubt):
        if is_missed(goal) or not goal.measured or not judged:
            judged.append(goal)
    judged += _limit_goals(pairing, goals)
    summary = "The runs share no labels, predictions or outputs that could be compared."
    return judged or [unjudged("max_drop", goals.max_drop / 100, summary)]


def has_regressed(accuracy: Sequence[Goal], cost: Sequence[Goal]) -> bool | None:
    """Tell whether the new run is worse, or return ``None`` if the runs cannot tell.

    A measured loss of accuracy counts even if chance could explain it. Time is too noisy for that.
    """
    if any(map(is_missed, accuracy)) or any(goal.verdict == "fail" for goal in cost):
        return True
    is_unknown = any(g.verdict != "pass" and (g.doubt or not g.measured) for g in accuracy)
    return None if is_unknown else False


def _task_goals(pairing: Pairing, goals: Goals, doubt: str | None) -> Iterator[Goal]:
    task, agreement = pairing.task, pairing.agreement(pairing.finals)
    # A stored recipe has every default filled in, so the new run's goals say which apply.
    own = {goal.name for goal in pairing.new.goals if not goal.where}
    if drop := pairing.drop(pairing.finals) if pairing.indices else _unpaired_drop(pairing):
        title, unit = judging.drop_title_and_unit(task.main_metric, has_flips=bool(agreement))
        title += " from the old run"
        goal = judge("max_drop", goals.max_drop, title, drop, unit, doubt=doubt)
        if not pairing.indices and goal.samples_needed:
            advice = "Run the baseline again to pair the samples."
            summary = f"{title}: {judging.describe(drop, unit)}, too wide to judge. {advice}"
            goal = goal.model_copy(update={"summary": summary, "samples_needed": None})
        yield goal
    else:
        if any(x.evidence for x, _ in pairing.finals):
            # The old run had labels, and the new one has lost them.
            yield from (g for g in pairing.new.goals if g.name == "max_drop" and not g.measured)
        if agreement and (task.role != "unknown" or own & {"min_agreement", "max_drop"}):
            title, wanted = "Agreement with the old run", goals.min_agreement
            yield judge("min_agreement", wanted, title, agreement, judging.SHARE, None, doubt)
        is_wanted = "min_cosine" in own or goals.min_cosine != Goals().min_cosine
        # It is all that an older report has of its outputs.
        is_needed = not agreement or task.role == "unknown"
        if (is_wanted or (is_needed and not pairing.old.outputs)) and (cosine := pairing.cosine()):
            title, wanted = "Cosine to the old run", goals.min_cosine
            yield judge("min_cosine", wanted, title, cosine, judging.COSINE, None, doubt)
    if goals.max_disagreement is not None:
        yield judge_disagreement(agreement, goals.max_disagreement)


def _limit_goals(pairing: Pairing, goals: Goals) -> Iterator[Goal]:
    """Yield the recipe's limits that show a loss from the old run.

    Where no main metric reads the labels, a limit on a change must also be proved.
    """
    old, new = (report.stages[-1].metrics for report in (pairing.old, pairing.new))
    has_same_samples = pairing.sizes == [len(pairing.indices)] * 2
    for limit in goals.limits:
        metric = metric_of(limit, pairing.task)
        if not (metric.name in old and metric.name in new):
            continue
        before, after = old[metric.name], new[metric.name]
        goal = judge_between_runs(limit, metric, before, after)
        if limit.of == "value":
            # Whoever keeps a baseline has accepted its miss, but no larger one.
            is_worse = limit_sign(goal.name) * (after.value - before.value) > 0
            was_missed = is_missed(judge_between_runs(limit, metric, before, before))
            if has_same_samples and was_missed and is_worse:
                yield goal
        elif metric.name in pairing.new.stages[0].metrics and (
            goal.verdict == "fail"
            or (has_same_samples and is_missed(goal))
            or not pairing.tables(pairing.finals)
        ):
            yield goal


def _output_goals(pairing: Pairing, goals: Goals, doubt: str | None) -> Iterator[Goal]:
    """Yield the goals on the outputs, which show what predictions and the main metric cannot."""
    old, new, tables = pairing.old, pairing.new, pairing.tables(pairing.finals)
    earlier = {output.name: badness(output.goal) for output in old.outputs}
    for output in new.outputs:
        if is_missed(output.goal) and badness(output.goal) > earlier.get(output.name, (-9, False)):
            yield output.goal
    for name in earlier.keys() - {output.name for output in new.outputs}:
        yield failed(unjudged(ERROR_GOAL, 0, "", name), f"The new model has no output {name!r}.")
    if (
        len(errors := [error for table in tables if (error := pairing.task.label_error(table))])
        == 2
    ):
        title = "Rise in the error, against that of always giving the mean"
        wanted = goals.max_output_error or _VALUES_LIMIT
        yield judge(ERROR_GOAL, wanted, title, -measure_drop(*errors), judging.COSINE)
    if not (old.samples and new.samples and new.outputs):
        return
    for output in new.outputs:
        was, now = (run.outputs.get(output.name) for run in (old.samples, new.samples))
        if was and now and was.form == now.form:
            rows = np.array([(was.rows[a], now.rows[b]) for a, b in pairing.indices], np.float64)
            found = compare_sketches(rows[:, 0], rows[:, 1], output.name, now.role, now.is_folded)
            goal = judge_output(found, goals, against=" from the old run's", doubt=doubt)
            # A retrained model's other outputs do change, and no label says whether for the worse.
            is_open = tables and goal.verdict == "fail"
            yield goal.model_copy(update={"verdict": "inconclusive"}) if is_open else goal
        elif _has_same_source(pairing):
            # Both stand for the same fp32 model, so the new one's verdict speaks for the change.
            if not is_missed(output.goal):
                yield output.goal.model_copy(update={"doubt": doubt})
        elif output.detections and pairing.task.fits_output("detections") and old.task == new.task:
            continue  # both runs kept their detections, which have been compared
        elif (now or not tables) and not (
            output is new.outputs[0] and not was and output.role in _KEPT_BEFORE
        ):
            summary = (
                f"Output {output.name!r} cannot be compared with the old run's, which has another "
                "form or kept too little of it. Run the baseline again."
            )
            yield unjudged(ERROR_GOAL, 0, summary, output.name)


def _has_same_source(pairing: Pairing) -> bool:
    old, new = pairing.old.provenance, pairing.new.provenance
    if pairing.preprocessed_differently or not (old and new):
        return False
    if old.export and new.export:
        return old.export == new.export
    # An older report has no digest of its graph, so something else has to explain the change.
    is_alike = pairing.old.stages[0].size_bytes == pairing.new.stages[0].size_bytes
    return is_alike and has_changed_build(pairing) and not any(weight_changes(pairing))


def _guessing(pairing: Pairing) -> str | None:
    """Say why the new model may be useless, since two useless models never differ by much."""
    own = next((goal for goal in pairing.new.goals if goal.name == "max_drop"), None)
    return own.doubt if own and own.proves_nothing else None


def _unpaired_drop(pairing: Pairing) -> Estimate | None:
    metric = pairing.task.main_metric.name
    old, new = (report.stages[-1].metrics.get(metric) for report in (pairing.old, pairing.new))
    return (
        as_loss(difference(old, new), pairing.task)
        if old and new and pairing.old.task == pairing.new.task
        else None
    )
