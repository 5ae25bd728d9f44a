"""What a report warns of in its final model."""

from collections.abc import Iterator

from pipeline.report.model import Execution, Stage
from pipeline.targets import TARGETS
from pipeline_runtime.errors import listing

_LOW_AGREEMENT = 0.9


def result_warnings(final: Stage) -> Iterator[str]:
    """Warn of results that may meet the goals, but that nobody would want to ship unawares."""
    if (agreement := final.metrics.get("agreement")) and agreement.high < _LOW_AGREEMENT:
        yield f"The final model agrees with fp32 on only {agreement.value:.1%} of the samples."
    for timing in final.latency:
        if timing.is_disturbed:
            yield (
                f"Other work on this machine disturbed the timing at batch {timing.batch_size}: it "
                f"took {timing.disturbance:.1f} of the cores. Do not trust these times; run again "
                "when the machine is idle."
            )
        if timing.speedup and timing.speedup.value < 1:
            yield (
                f"The final model {'is' if timing.speedup.high < 1 else 'may be'} slower than fp32 "
                f"at batch {timing.batch_size} on {timing.provider}: {timing.speedup.value:.2f}×"
                + (f", in {timing.graph}." if timing.graph else ".")
            )


def provider_warnings(final: Stage, execution: Execution) -> Iterator[str]:
    provider, has_fp16 = execution.settings.provider, "fp16" in final.precision
    if caveat := execution.settings.target.caveat:
        yield caveat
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
        if "int" in final.precision and timing.products and "int8" not in timing.products:
            ran, stored = " and ".join(timing.products), final.precision.partition("+")[0]
            yield f"On {provider}, only the weights are {stored}: the products ran in {ran}."
