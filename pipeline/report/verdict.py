"""Judging the goal, and the warnings that go with a result."""

from collections.abc import Iterator

from pipeline.evaluate.metrics import Comparison
from pipeline.report.model import Goal, Stage, Verdict

_LOW_AGREEMENT = 0.9
_LOW_SNR_DB = 15


def judge(
    comparison: Comparison, max_drop: float, why_unmeasured: str, class_count: int | None
) -> tuple[Goal, str]:
    """``pass`` or ``fail`` only when the whole interval of the drop is on one side of the goal."""
    drop, limit = comparison.drop, max_drop / 100
    verdict: Verdict = "inconclusive"
    if comparison.broken_samples:
        verdict = "fail"
        sentence = f"The final model gives NaN or infinity on {comparison.broken_samples} samples."
    elif drop is None:
        sentence = f"Top-1 was not measured: {why_unmeasured}."
    else:
        change = (
            f"Top-1 drop: {drop.value * 100:.2f} points (95% interval {drop.low * 100:.2f} to "
            f"{drop.high * 100:.2f}, {drop.n} samples)"
        )
        goal = f"the goal of {max_drop:g}"
        if drop.low > limit:
            verdict, sentence = "fail", f"{change}, beyond {goal}."
        elif drop.value > limit:
            sentence = (
                f"{change}. That exceeds {goal}, though chance could explain it. "
                "Do not ship this model without evaluating more samples."
            )
        elif (top1 := comparison.reference["top1"]).low <= 1 / (class_count or top1.n):
            sentence = (
                f"{change}, but that proves nothing: at {top1.value:.1%}, fp32 itself may be no "
                "better than guessing. Check the labels, the preprocessing and the weights."
            )
        elif drop.high <= limit:
            verdict, sentence = "pass", f"{change}, within {goal}."
        else:
            sentence = f"{change}. That meets {goal}, but more samples are needed to be sure."
    return Goal(name="max_drop", limit=limit, measured=drop, verdict=verdict), sentence


def result_warnings(stages: list[Stage]) -> Iterator[str]:
    """Results that meet the goal on paper, and that nobody would want to ship unawares."""
    final = stages[-1]
    if agreement := final.metrics.get("agreement"):
        if agreement.high < _LOW_AGREEMENT:
            yield f"The final model agrees with fp32 on only {agreement.value:.1%} of the samples."
    elif (snr := final.metrics.get("snr_db")) and snr.high < _LOW_SNR_DB:
        yield f"The final model's output is far from fp32's: {snr.value:.1f} dB signal to noise."
    for stage in stages:
        if stage.name == "quantize" and not stage.details["layers"]:
            yield "No layer was quantized: the final model is still fp32."
    for timing in final.latency:
        if final.precision == "int8" and timing.provider != "cpu":
            yield (
                f"The int8 model was built for the CPU. Under {timing.provider}, ONNX Runtime runs "
                "its integer layers on the CPU or in float, so that time is not GPU int8."
            )
        if timing.speedup and timing.speedup.high < 1:
            yield (
                f"The final model is slower than fp32 at batch {timing.batch_size} on "
                f"{timing.provider}: {timing.speedup.value:.2f}×."
            )
