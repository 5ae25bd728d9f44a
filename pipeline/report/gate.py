"""``--gate``: whether a change may go in, on a set too small to prove a budget."""

from typing import Literal

from pipeline.report.model import Comparison, Report

Gate = Literal["green", "red", "unknown"]

_SAID: dict[Gate, str] = {
    "green": "Nothing that was measured is worse than the baseline by more than its goal.",
    "red": "The model is worse than the baseline, or fails a goal of its own.",
    "unknown": "The runs cannot tell whether the model is worse than the baseline.",
}


def gate(result: Report | Comparison) -> tuple[Gate, str]:
    """Over every provider, with the reason."""
    runs = result.by_provider.values() if isinstance(result, Report) else ()
    comparisons = (
        [result] if isinstance(result, Comparison) else [r.baseline for r in runs if r.baseline]
    )
    regressed = {comparison.regressed for comparison in comparisons}
    colour: Gate = "unknown" if None in regressed else "green"
    if result.verdict == "fail" or True in regressed:
        colour = "red"
    return colour, _SAID[colour]
