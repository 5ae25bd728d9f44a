"""Cross-layer equalization: every channel of a tensor gets to use most of the 256 levels.

ReLU, pooling and addition commute with a positive scale for each channel. The tensors that they
join form a stream. Convolutions that write into it divide by the scale, and those that read from
it multiply by it, so the model computes what it did before.
"""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, is_op, produced_by, readers, replace
from pipeline.passes.quantize.convolutions.layer import Convolution
from pipeline.passes.quantize.convolutions.observers import Reach
from pipeline.passes.quantize.convolutions.region import Kernel, is_gate, tensors_of

# A channel that calibration found quiet may wake up on other data, so each is given this many times
# the median channel's reach on top of its own.
_RESERVE = 3.0
_LEAST_RESERVE = 0.01
# A Mul over a whole image is worth its time when the median channel would lose three bits.
_SPREAD_WORTH_A_MUL = 8


def equalize(kernels: list[Kernel], reach: dict[ir.Value, Reach]) -> set[ir.Node]:
    """Rescale the streams in place. Returns the convolutions that changed."""
    scales: dict[ir.Value, np.ndarray] = {}
    for stream in _streams(kernels):
        if (scale := _scale(stream, kernels, reach)) is not None:
            scales |= dict.fromkeys(stream, scale)
    changed = set()
    for kernel in kernels:
        sides = scales.get(kernel.inputs[0]), scales.get(kernel.output)
        if is_op(kernel.node, "Conv") and any(side is not None for side in sides):
            Convolution(kernel.node).rescale(*sides)
            changed.add(kernel.node)
    for value, scale in scales.items():
        _bridge(value, scale, kernels)
    return changed


def _streams(kernels: list[Kernel]) -> list[list[ir.Value]]:
    streams = {value: [value] for value in tensors_of(kernels)}
    for kernel in kernels:
        if not is_op(kernel.node, "Conv"):
            joined = [value for value in kernel.inputs if not is_gate(value)]
            members = (member for value in (*joined, kernel.output) for member in streams[value])
            merged = list(dict.fromkeys(members))
            for member in merged:
                streams[member] = merged
    return [stream for value, stream in streams.items() if value is stream[0]]


def _scale(
    stream: list[ir.Value], kernels: list[Kernel], reach: dict[ir.Value, Reach]
) -> np.ndarray | None:
    # Concat moves channels, and broadcasting shares one among many.
    if any(produced_by(value, "Concat") or is_gate(value) for value in stream):
        return None
    if len({len(reach[value].largest) for value in stream}) > 1:
        return None
    largest = np.max([reach[value].largest for value in stream], axis=0)
    if not largest.any():
        return None
    typical = np.median(largest[largest > 0])
    costly = any(
        _meets_float(value, kernels) and not produced_by(value, "GlobalAveragePool")
        for value in stream
    )
    if costly and largest.max() < _SPREAD_WORTH_A_MUL * typical:
        return None
    # A small channel that peaks alike in every sample is small for good, and needs less reserve.
    usual = np.max([reach[value].usual for value in stream], axis=0)
    surprise = np.where(usual > 0, largest * (largest / np.maximum(usual, 1e-30)) ** 2, typical)
    scale = largest + _RESERVE * surprise.clip(_LEAST_RESERVE * typical, typical)
    # ReLU6 now cuts a channel at 6 × scale. With scales of at most 1 that are at least in
    # proportion to the reach, a channel that got to 6 is cut there and no other is cut at all.
    capped = [k.output for k in kernels if k.ceiling is not None and k.output in stream]
    if any((reach[value].largest < largest).any() for value in capped):
        return None
    return (scale / scale.max()).astype(np.float32)


def _meets_float(value: ir.Value, kernels: list[Kernel]) -> bool:
    if all(kernel.output is not value for kernel in kernels) or value.is_graph_output():
        return True
    return not set(readers(value)) <= {kernel.node for kernel in kernels}


def _bridge(value: ir.Value, scale: np.ndarray, kernels: list[Kernel]) -> None:
    """Where a stream starts or ends in float, a Mul stands in for the missing convolution."""
    if not _meets_float(value, kernels):
        return
    writer = next((kernel for kernel in kernels if kernel.output is value), None)
    inside = [kernel for kernel in kernels if value in kernel.inputs]
    nodes = {kernel.node for kernel in inside}
    uses = [use for use in value.uses() if use.node in nodes]
    factor = scale.reshape(-1, *[1] * ((writer or inside[0]).rank - 2))
    if writer is None:
        scaled = Builder(inside[0].node).op("Mul", value, 1 / factor)
    else:
        scaled = value
        mul = Builder(writer.node).node("Mul", [None, factor], 1)
        replace(value, mul.outputs[0])
        mul.replace_input_with(0, value)
    for node, index in uses:
        node.replace_input_with(index, scaled)
