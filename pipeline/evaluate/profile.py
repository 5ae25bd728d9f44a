"""Where a model ran, in what precision and for how long, from ONNX Runtime's own profiler."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pipeline.targets import TARGETS
from pipeline.targets.base import Target
from pipeline.targets.kernels import ROUNDS_BLOCKS
from pipeline_runtime.batching import Arrays
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.sessions.session import Session

Event = dict[str, Any]

LOOKS = "first_look"
"""The name of a loop whose body is the whole network."""

_RUNS = 3
_HEAVY = ("MatMul", "Gemm", "Conv", "Attention", "Einsum")
_PRECISIONS = {"float": "fp32", "float16": "fp16", "double": "fp64", "uint8": "int8"}


@dataclass(frozen=True)
class Profile:
    """The part of a ``Latency`` that comes from the profiler. The fields are described there."""

    operators_ms: dict[str, float] = field(default_factory=dict)
    nodes: dict[str, int] = field(default_factory=dict)
    products: dict[str, int] = field(default_factory=dict)
    products_elsewhere: list[str] = field(default_factory=list)


def profile(session: Session, batch: Arrays) -> Profile:
    """Profile a session and stop its profiling. The result is empty if it was not profiling."""
    if not session.is_profiling:
        return Profile()
    for _ in range(_RUNS):
        session.run(batch)
    return read_profile(
        session.end_profiling(),
        TARGETS[session.settings.provider],
        ROUNDS_BLOCKS in session.metadata,
    )


def read_profile(events: list[Event], target: Target, rounds_blocks: bool = False) -> Profile:
    provider = _place(target.execution_provider)
    times: dict[str, float] = defaultdict(float)
    nodes: Counter[str] = Counter()
    products: Counter[str] = Counter()
    elsewhere = set()
    # A node's quickest run is the one that neither a cold start nor another process disturbed.
    quickest: dict[object, float] = defaultdict(lambda: float("inf"))
    for event in events:
        quickest[_work(event)] = min(event["dur"], quickest[_work(event)])
    for event in _last_run(events):
        operator = event["args"]["op_name"]
        place = _place(event["args"]["provider"])
        times[operator] += quickest[_work(event)] / 1000
        nodes[place] += 1
        if any(word in operator for word in _HEAVY):
            products[_precision(event, rounds_blocks and not target.is_gpu)] += 1
            if operator == "QAttention":
                products["fp32"] += 1  # only its projection is in integers
            elsewhere |= {operator} if place != provider else set()
    if not target.runs_anywhere and not nodes[provider]:
        raise PipelineError(
            f"provider {target.name!r} took none of the model's nodes, so the time would be "
            f"that of {' and '.join(nodes)}. Choose that provider instead."
        )
    # A GPU kernel's event ends when it is launched, not when it is done.
    has_times = not target.is_gpu and any(times.values())
    slowest = sorted(times, key=lambda operator: -times[operator]) if has_times else []
    operators = {operator: round(times[operator], 3) for operator in slowest}
    return Profile(operators, dict(nodes), dict(products.most_common()), sorted(elsewhere))


def _work(event: Event) -> tuple[str, str]:
    """Identify a node and the shapes that it ran on."""
    return event["name"], str(event.get("args", {}).get("input_type_shape"))


def _place(execution_provider: str) -> str:
    return execution_provider.removesuffix("ExecutionProvider").lower()


def _last_run(events: list[Event]) -> Iterator[Event]:
    start = max((event["ts"] for event in events if event["name"] == "model_run"), default=0)
    kernels = [e for e in events if e["name"].endswith("_kernel_time") and e["ts"] >= start]
    loop_end = 0
    for event in sorted(kernels, key=lambda event: (event["ts"], -event["dur"])):
        # A loop's time holds that of its nodes. A branch runs once, so its nodes stand for it.
        is_branch = event["args"]["op_name"] == "If" or event["name"] == f"{LOOKS}_kernel_time"
        if event["ts"] >= loop_end and not is_branch:
            yield event
            if event["args"]["op_name"] in ("Loop", "Scan"):
                loop_end = event["ts"] + event["dur"]


def _precision(kernel: Event, rounds_blocks: bool) -> str:
    """Return the precision of a kernel's activations, or int8 if it quantizes them itself."""
    name = kernel["args"]["op_name"]
    if name.startswith("DynamicQuantize") or (name == "MatMulNBits" and rounds_blocks):
        return "int8"
    inputs = kernel["args"]["input_type_shape"]
    kind = next((kind for described in inputs for kind in described), "unknown")
    return _PRECISIONS.get(kind, kind)
