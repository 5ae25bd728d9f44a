"""Cross-layer equalization: every channel of a tensor gets to use most of the levels.

ReLU, pooling and addition commute with a positive scale for each channel. The tensors that they
join form a stream. Convolutions that write into it divide by the scale, and those that read from
it multiply by it, so the model computes what it did before.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir
from scipy.cluster.hierarchy import DisjointSet

from pipeline.graph.edit import Builder, is_op, produced_by, readers, replace
from pipeline.passes.quantize.calibration.region import Reach
from pipeline.passes.quantize.layers.convolution import Convolution
from pipeline.passes.quantize.layers.region import IntegerOp, is_gate, tensors_of

# A channel that calibration found quiet may wake up on other data, so each is given this many times
# the median channel's reach on top of its own.
_RESERVE = 3.0
_LEAST_RESERVE = 0.01
# A Mul over a whole image is worth its time when the median channel would lose three bits.
_SPREAD_WORTH_A_MUL = 8
# The parts of a Concat may share a scale if the smallest loses at most three bits by it, or one
# where only float operators read the result.
_LIKE, _LIKE_BEFORE_FLOAT = 8, 2
# A float Concat's small part may have few of its channels.
_SMALL_PART = 0.1


def unlike_joins(region: list[IntegerOp], reach: dict[ir.Value, Reach]) -> set[ir.Node]:
    """Return the Concats that must run in float, such as one of pixels and probabilities."""
    read, found = {value for op in region for value in op.inputs}, set()
    for op in (op for op in region if is_op(op.node, "Concat")):
        parts = [size for value in op.inputs if (size := reach[value].largest.max())] or [0]
        if max(parts) > (_LIKE if op.output in read else _LIKE_BEFORE_FLOAT) * min(parts):
            found.add(op.node)
    return found


class _Links:
    """Which of a region's operators write and read each tensor."""

    def __init__(self, region: list[IntegerOp]) -> None:
        self.nodes = {op.node for op in region}
        self.writer = {op.output: op for op in region}
        self.readers = defaultdict[ir.Value, list[IntegerOp]](list)
        for op in region:
            for value in dict.fromkeys(op.inputs):
                self.readers[value].append(op)

    def meets_float(self, value: ir.Value) -> bool:
        if value not in self.writer or value.is_graph_output():
            return True
        return not self.nodes.issuperset(readers(value))


def equalize(region: list[IntegerOp], reach: dict[ir.Value, Reach]) -> set[ir.Node]:
    """Rescale the streams in place, and return the convolutions that changed."""
    scales: dict[ir.Value, np.ndarray] = {}
    links = _Links(region)
    for stream in _streams(region):
        if (scale := _scale(stream, links, reach)) is not None:
            scales |= dict.fromkeys(stream, scale)
    changed = set()
    for op in region:
        sides = scales.get(op.inputs[0]), scales.get(op.output)
        if is_op(op.node, "Conv") and any(side is not None for side in sides):
            Convolution(op.node).rescale(*sides)
            changed.add(op.node)
    for value, scale in scales.items():
        _bridge(value, scale, links)
    return changed


def _streams(region: list[IntegerOp]) -> list[list[ir.Value]]:
    tensors = tensors_of(region)
    joined = DisjointSet(tensors)
    for op in (op for op in region if not is_op(op.node, "Conv")):
        for value in (value for value in op.inputs if not is_gate(value)):
            joined.merge(value, op.output)
    streams = defaultdict(list)
    for value in tensors:
        streams[joined[value]].append(value)
    return list(streams.values())


def _scale(
    stream: list[ir.Value], links: _Links, reach: dict[ir.Value, Reach]
) -> np.ndarray | None:
    writers = [links.writer[value] for value in stream if value in links.writer]
    # Concat moves channels, and broadcasting shares one among many.
    if any(is_op(op.node, "Concat") for op in writers) or any(map(is_gate, stream)):
        return None
    if len({len(reach[value].largest) for value in stream}) > 1:
        return None
    largest = np.max([reach[value].largest for value in stream], axis=0)
    if not largest.any():
        return None
    is_joined = any(produced_by(value, "Concat") for value in stream)
    typical = np.quantile(largest[largest > 0], _SMALL_PART if is_joined else 0.5)
    costly = any(
        links.meets_float(value) and not produced_by(value, "GlobalAveragePool") for value in stream
    )
    if costly and largest.max() < _SPREAD_WORTH_A_MUL * typical:
        return None
    # A small channel that peaks alike in every sample is small for good, and needs less reserve.
    usual = np.max([reach[value].usual for value in stream], axis=0)
    surprise = np.where(usual > 0, largest * (largest / np.maximum(usual, 1e-30)) ** 2, typical)
    scale = largest + _RESERVE * surprise.clip(_LEAST_RESERVE * typical, typical)
    # ReLU6 now cuts a channel at 6 × scale. With scales of at most 1 that are at least in
    # proportion to the reach, a channel that got to 6 is cut there and no other is cut at all.
    capped = [op.output for op in writers if op.ceiling is not None]
    if any((reach[value].largest < largest).any() for value in capped):
        return None
    return (scale / scale.max()).astype(np.float32)


def _bridge(value: ir.Value, scale: np.ndarray, links: _Links) -> None:
    """Add a Mul where a stream starts or ends in float, since no convolution takes its scale."""
    if not links.meets_float(value):
        return
    writer, inside = links.writer.get(value), links.readers[value]
    nodes = {op.node for op in inside}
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
