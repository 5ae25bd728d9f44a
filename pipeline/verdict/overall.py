"""The verdict of a run that has a baseline, or several providers."""

from collections.abc import Sequence

from pipeline.recipe.goals import Goals
from pipeline.report.model import Report, worst
from pipeline.verdict.baseline import compare_reports
from pipeline.verdict.cost import untimed_goals
from pipeline.verdict.goals import summarize


def against_baseline(
    report: Report, baseline: Report | None, goals: Goals, is_main: bool
) -> Report:
    """Add the comparison with the baseline's model for the same provider.

    The two main models are compared even if their providers differ.
    """
    if baseline is None:
        return report
    earlier = baseline.by_provider.get(report.provider) or (baseline if is_main else None)
    if earlier is None:
        warning = f"The baseline has no model for {report.provider}, so this one is not compared."
        return report.model_copy(update={"warnings": [*report.warnings, warning]})
    comparison = compare_reports(earlier, report, {})
    if untimed := untimed_goals(report.stages[-1], report.provider, goals, ["max_slowdown"]):
        judged = [*comparison.goals, *untimed]
        verdict = worst(goal.verdict for goal in judged)
        update = {"goals": judged, "verdict": verdict, "summary": summarize(judged)}
        comparison = comparison.model_copy(update=update)
    verdict = worst([report.verdict, comparison.verdict])
    summary = report.summary if verdict == report.verdict else comparison.summary
    return report.model_copy(
        update={"verdict": verdict, "summary": summary, "baseline": comparison}
    )


def side_by_side(main: Report, others: Sequence[Report]) -> Report:
    """Add the other providers' reports to the main one, which takes the worst verdict of all."""
    if not others:
        return main
    verdict = worst(report.verdict for report in (main, *others))
    ordered = sorted((main, *others), key=lambda report: report.verdict != verdict)
    warnings = [f"{r.provider}: {w}" for r in others for w in r.warnings if w not in main.warnings]
    return main.model_copy(
        update={
            "verdict": verdict,
            "summary": " ".join(f"{report.provider}: {report.summary}" for report in ordered),
            "warnings": [*main.warnings, *warnings],
            "other_providers": {report.provider: report for report in others},
        }
    )
