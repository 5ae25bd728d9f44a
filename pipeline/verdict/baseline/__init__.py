"""Comparing a run with an earlier one, from their reports alone."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.recipe.load import stored_recipe
from pipeline.report.cleaning import cleaned
from pipeline.report.concealing import concealed, with_words, words_in
from pipeline.report.differences import find_differences
from pipeline.report.folder import read_previews, read_report, write_comparison_folder
from pipeline.report.html import Previews
from pipeline.report.model import Comparison, Report, Side, worst
from pipeline.verdict.baseline.cause import find_cause
from pipeline.verdict.baseline.changes import list_changes
from pipeline.verdict.baseline.cost import cost_warnings, judge_cost
from pipeline.verdict.baseline.judging import has_regressed, judge_accuracy
from pipeline.verdict.baseline.pairing import pair_runs
from pipeline.verdict.goals import is_missed, summarize
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.messages import clean_errors
from pipeline_runtime.paths import from_home

Run = Report | str | os.PathLike[str]


@clean_errors()
def compare(
    old: Run,
    new: Run,
    *,
    output: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Comparison:
    """Judge a new run against an old one. Each is a report, an output folder or its report.json.

    The goals are the new run's; ``overrides`` changes them, as in ``{"goals.max_drop": 0.5}``.
    With ``output``, the comparison's pages are written to that folder.
    """
    for key in overrides or ():
        if key.partition(".")[0] != "goals" and key != "report.gallery":
            raise PipelineError(f"--set {key}: a comparison takes only goals and report.gallery")
    before, after = (
        run if isinstance(run, Report) else read_report(Path(run)) for run in (old, new)
    )
    earlier, later = (
        {} if isinstance(run, Report) else read_previews(from_home(run)) for run in (old, new)
    )
    comparison = compare_reports(before, after, overrides or {}, (earlier, later))
    for name in (name for name in after.other_providers if name in before.other_providers):
        pair = before.other_providers[name], after.other_providers[name]
        comparison = _joined(comparison, name, compare_reports(*pair, overrides or {}))
    if output is not None:
        write_comparison_folder(from_home(output), comparison, earlier | later)
    return concealed(comparison)


def compare_reports(
    old: Report, new: Report, overrides: Mapping[str, Any], previews: Sequence[Previews] = ({}, {})
) -> Comparison:
    """Compare two reports. ``previews`` has each one's, for the gallery."""
    # An older report may hold secrets, and paths of another person's machine.
    old, new = cleaned((old, new), any_home=True)
    recipe, pairing = stored_recipe(new.recipe, overrides), pair_runs(old, new)
    accuracy = judge_accuracy(pairing, recipe.goals)
    cost = list(judge_cost(pairing, recipe.goals))
    goals = [*accuracy, *cost]
    cause, explanation = find_cause(pairing) if any(map(is_missed, accuracy)) else (None, None)
    warnings = [*pairing.warnings(), *cost_warnings(pairing, recipe.goals)]
    if failed := [goal for goal in new.goals if goal.verdict == "fail"]:
        warnings.append(f"The new run fails its own goals. {summarize(failed)}")
    task, pictured = pairing.task, {key for own in previews for key in own}
    differences = find_differences(pairing.finals, task, recipe.report.gallery, pictured)
    was, now = (
        {key: x.words for key, x in own.items() if x.words} | words_in(report.samples, task)
        for own, report in zip(previews, (old, new), strict=True)
    )
    return Comparison(
        verdict=worst(goal.verdict for goal in goals),
        summary=summarize(goals),
        warnings=warnings,
        task=new.task,
        task_metrics=list(pairing.task.metrics),
        shared_samples=len(pairing.finals) or None,
        goals=goals,
        regressed=has_regressed(accuracy, cost),
        cause=cause,
        explanation=explanation,
        changes=list_changes(pairing),
        differences=with_words(differences, task, was, now),
        old=_side(old),
        new=_side(new),
    )


def _joined(main: Comparison, provider: str, other: Comparison) -> Comparison:
    """Let another provider's goals count towards the verdict and the gate."""
    named = (
        goal.model_copy(update={"where": provider, "summary": f"{provider}: {goal.summary}"})
        for goal in other.goals
    )
    goals, regressed = [*main.goals, *named], {main.regressed, other.regressed}
    update: dict[str, Any] = {
        "goals": goals,
        "verdict": worst(goal.verdict for goal in goals),
        "summary": summarize(goals),
        "regressed": True if True in regressed else None if None in regressed else False,
    }
    for side in ("old", "new"):
        own, missed = getattr(main, side), getattr(other, side).missed_goals
        missed = own.missed_goals | {f"{provider}: {name}": x for name, x in missed.items()}
        update[side] = own.model_copy(update={"missed_goals": missed})
    return main.model_copy(update=update)


def _side(report: Report) -> Side:
    final = report.stages[-1].model_copy(update={"details": {}, "steps": []})
    return Side(
        model=report.model, verdict=report.verdict, missed_goals=report.missed_goals, final=final
    )
