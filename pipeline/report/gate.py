"""A command's one answer for a result: its verdict, or under ``--gate`` the gate's colour."""

from typing import Literal

from pipeline.report.model import Comparison, Report
from pipeline_runtime.errors import listing
from pipeline_runtime.manifest import Standing

Gate = Literal["green", "red", "unknown"]
_GREEN = "Nothing that was measured is worse than the baseline by more than its goal."


def gate(result: Report | Comparison, is_strict: bool = False) -> tuple[Gate, str]:
    """Say whether a change may go in, and why. Every provider's model counts."""
    runs = result.by_provider.values() if isinstance(result, Report) else ()
    comparisons = (
        [result] if isinstance(result, Comparison) else [r.baseline for r in runs if r.baseline]
    )
    regressed = {comparison.regressed for comparison in comparisons}
    missed = [(x.old.missed_goals, x.new.missed_goals) for x in comparisons]
    missed += [({}, report.missed_goals) for report in runs if not report.baseline]
    has_failed = any("fail" in now.values() for _, now in missed)
    if result.verdict == "fail" or True in regressed or has_failed:
        return "red", "The model is worse than the baseline, or fails a goal of its own."
    if None in regressed:
        return "unknown", "The runs cannot tell whether the model is worse than the baseline."
    if new := [name for was, now in missed for name in now if name not in was]:
        return "unknown", f"The model misses its own {listing(new)}, and the baseline did not."
    if is_strict and result.verdict != "pass":
        return "unknown", f"{_GREEN} But --strict asks for proof, which these samples do not give."
    if shared := [name for _, now in missed for name in now]:
        return "green", f"{_GREEN} Like the baseline, the model misses its own {listing(shared)}."
    return "green", _GREEN


def answer(result: Report | Comparison, is_gated: bool, is_strict: bool) -> str:
    """Return the word that decides the exit code."""
    if is_gated:
        return gate(result, is_strict)[0]
    if result.verdict != "inconclusive":
        return result.verdict
    if isinstance(result, Comparison):
        is_missed = result.misses_goal
    else:
        is_missed = any(r.standing == Standing.MISSED for r in result.by_provider.values())
    return "unknown" if is_missed or is_strict else result.verdict
