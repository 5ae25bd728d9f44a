"""How one number is written."""

from pipeline.evaluate.intervals import Estimate


def interval(estimate: Estimate | None, factor: float, style: str) -> str:
    if estimate is None:
        return ""
    value, low, high = (
        format(x * factor, style) for x in (estimate.value, estimate.low, estimate.high)
    )
    # One value, as an evaluate_func gives, has no interval.
    return value if estimate.n == 1 and low == high else f"{value} [{low}, {high}]"


def figure(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"
