"""What a report says about where, and in what precision, its model ran."""

from collections.abc import Iterator, Sequence

from pipeline.core.errors import listing
from pipeline.recipe.goals import Goals
from pipeline.report.model import Execution, Goal, Stage
from pipeline.targets import TARGETS

TIME_GOALS = ("min_speedup", "max_latency_ms")


def untimed_goals(final: Stage, provider: str, goals: Goals, names: Sequence[str]) -> list[Goal]:
    """Those of the named goals that the recipe sets, if the model was not timed."""
    return [
        Goal(
            name=name,
            limit=wanted / 100 if name == "max_slowdown" else wanted,
            measured=None,
            verdict="inconclusive",
            summary=f"goals.{name} cannot be judged: latency was not measured on {provider}.",
            where=provider,
        )
        for name in names
        if not final.latency and (wanted := getattr(goals, name)) is not None
    ]


def provider_warnings(final: Stage, execution: Execution) -> Iterator[str]:
    provider, has_fp16 = execution.settings.provider, "fp16" in final.precision
    if execution.measured_on != provider:
        yield (
            f"The model was built for {provider} and has not run there. Its latency was not "
            "measured, and its accuracy was checked on the CPU provider."
        )
    if has_fp16 and TARGETS[execution.measured_on].runs_anywhere:
        yield (
            "The CPU provider computes many fp16 operators in fp32. The accuracy shows the "
            "rounding of the weights, but only some of the activations', and may hide an overflow."
        )
    for timing in final.latency:
        if timing.products_elsewhere:
            yield f"{provider} left {listing(timing.products_elsewhere)} to another provider."
        if "int8" in final.precision and timing.products and "int8" not in timing.products:
            ran = " and ".join(timing.products)
            yield f"On {provider}, only the weights are int8: the products ran in {ran}."
