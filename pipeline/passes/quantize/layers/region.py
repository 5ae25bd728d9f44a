"""The operators that run in integers: the convolutions, and what lies between them."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.graph.edit import (
    attribute,
    constant,
    is_op,
    nodes_behind,
    operand,
    optional_operand,
    produced_by,
    readers,
    scalar,
    sole_reader,
)
from pipeline.graph.operators import as_pooling
from pipeline.passes.quantize.config import Config
from pipeline.passes.quantize.layers.convolution import Convolution

_MEANS = ("ReduceMean", "GlobalAveragePool")
_UPSAMPLING = ("Resize", "ConvTranspose")
_UNARY = ("MaxPool", "AveragePool", "GlobalAveragePool", "LeakyRelu")


@dataclass(frozen=True)
class IntegerOp:
    """An operator that reads integer tensors and writes one."""

    node: ir.Node
    inputs: tuple[ir.Value, ...]
    rank: int
    rectifier: ir.Node | None
    """A ReLU or ReLU6 after the node. Saturation does its work, unless the range is symmetric."""

    @property
    def output(self) -> ir.Value:
        return (self.rectifier or self.node).outputs[0]

    @property
    def ceiling(self) -> float | None:
        """Return the rectifier's upper limit, such as the 6 of ReLU6."""
        return scalar(optional_operand(self.rectifier, 2)) if self.rectifier else None


def find_region(
    graph: ir.Graph, layers: list[Convolution], config: Config, without: Collection[ir.Node] = ()
) -> list[IntegerOp]:
    """Return the operators that can run in integers, in the graph's order.

    A spatial mean on the way is rewritten as pooling.
    """
    convolutions = {layer.node: layer.weight.ndim for layer in layers}
    # A squeeze-and-excite block is faster in integers even after a float activation.
    ranks = {x: rank for node, rank in convolutions.items() if (x := _excited_by(node))}
    region = []
    for node in [node for node in graph if config.allows(node.op_type) and node not in without]:
        if is_op(node, "ReduceMean") and node.inputs[0] in ranks:
            node = as_pooling(node, ranks[operand(node, 0)])
        inputs = tuple(value for value in node.inputs if value is not None)
        if node in convolutions:
            inputs, rank = inputs[:1], convolutions[node]
        elif _has_integer_form(node, inputs, ranks):
            rank = max(ranks.get(value, 0) for value in inputs)
        else:
            continue
        # MaxPool keeps its input's range, so it cannot saturate at zero.
        rectifier = None if is_op(node, "MaxPool") else _rectifier(node.outputs[0])
        region.append(IntegerOp(node, inputs, rank, rectifier))
        ranks[region[-1].output] = rank
    return region


def tensors_of(region: list[IntegerOp]) -> list[ir.Value]:
    return list(dict.fromkeys(v for op in region for v in (*op.inputs, op.output)))


def pools_only_in_float(node: ir.Node) -> bool:
    """Tell whether a node is a pooling that the integer kernel would get wrong.

    The integer kernel has no dilations, and counts what overhangs the edge as padding.
    """
    overhangs = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    return is_op(node, "AveragePool") and bool(overhangs or "dilations" in node.attributes)


def is_gate(value: ir.Value) -> bool:
    """Tell whether a value is a squeeze-and-excite factor: a convolution squashed into 0 to 1."""
    squash = produced_by(value, "Sigmoid", "HardSigmoid")
    source = operand(squash, 0) if squash else None
    # SiLU has the same operators, but reads the convolution twice.
    return source is not None and bool(produced_by(source, "Conv") and sole_reader(source))


def gate_branches(region: list[IntegerOp]) -> set[ir.Value]:
    """Return the tensors from each squeeze-and-excite block's pooling to its last convolution."""
    found: set[ir.Value] = set()
    for op in (op for op in region if is_op(op.node, "Conv") and _excited_by(op.node)):
        nodes = nodes_behind(
            op.inputs, lambda node: not is_op(node, "Shape"), lambda x: not is_op(x, *_MEANS)
        )
        sources = (value for node in nodes if not is_op(node, *_MEANS) for value in node.inputs)
        # Otherwise the gate is made from the whole map too, and not only from its mean.
        if not any(value and value.is_graph_input() for value in sources):
            found.update(value for node in nodes for value in node.outputs)
    return found


def _excited_by(convolution: ir.Node) -> ir.Value | None:
    """Return the tensor that is both pooled and multiplied by this convolution's gate."""
    squash = sole_reader(convolution.outputs[0], "Sigmoid", "HardSigmoid")
    mul = sole_reader(squash.outputs[0], "Mul") if squash else None
    for value in mul.inputs if mul else ():
        if value and any(is_op(n, *_MEANS) for n in value.consumers()):
            return value
    return None


def _has_integer_form(
    node: ir.Node, inputs: tuple[ir.Value, ...], ranks: dict[ir.Value, int]
) -> bool:
    outside = [value for value in inputs if value not in ranks]
    if len(outside) == len(inputs) or len(node.outputs) != 1:
        return False
    if is_op(node, "Mul"):
        return len(outside) == 1 and is_gate(outside[0])
    if pools_only_in_float(node):
        return False
    if is_op(node, "Add"):
        # A shortcut may come from a float operator, if a convolution rounds it anyway.
        return all(any(is_op(n, "Conv") for n in value.consumers()) for value in outside) and all(
            constant(value) is None for value in outside
        )
    if is_op(node, "Concat") and outside:
        # A U-Net's upsampled part may come from a float operator, if the join is rounded anyway.
        (joined,) = node.outputs
        is_rounded = all(is_op(n, "Conv") for n in readers(joined)) and not joined.is_graph_output()
        return is_rounded and all(produced_by(value, *_UPSAMPLING) for value in outside)
    return not outside and is_op(node, "Concat", *_UNARY)


def _rectifier(value: ir.Value) -> ir.Node | None:
    node = sole_reader(value, "Relu", "Clip")
    if node is None or node.op_type == "Relu":
        return node
    low, high = (scalar(optional_operand(node, index)) for index in (1, 2))
    return node if low == 0 and high is not None and high > 0 else None
