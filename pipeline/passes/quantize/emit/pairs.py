"""Placing QuantizeLinear and DequantizeLinear pairs on activations."""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    ints,
    is_op,
    operand,
    produced_by,
    readers,
    replace,
    sole_reader,
)
from pipeline.passes.quantize.activations import ActivationPlan
from pipeline.passes.quantize.layers.region import IntegerOp, pools_only_in_float
from pipeline.passes.quantize.plan import LinearPlan

_PAIRS_PASS = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")


def build_quantize(
    builder: Builder, source: ir.Value, plan: ActivationPlan
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Round a value, and return the integers, their scale and their zero point."""
    assert plan.spec is not None and plan.scale, "a static range needs calibration"
    scale = builder.constant(np.float32(plan.scale))
    zero_point = builder.constant(np.array(plan.zero_point, plan.spec.dtype))
    return builder.op("QuantizeLinear", source, scale, zero_point), scale, zero_point


def build_pair(builder: Builder, source: ir.Value, plan: ActivationPlan) -> ir.Value:
    return builder.op("DequantizeLinear", *build_quantize(builder, source, plan))


def build_row_scales(builder: Builder, source: ir.Value, layer: LinearPlan) -> ir.Value:
    op, plan = builder.op, layer.input
    # Before 1.32, ONNX Runtime ignores a negative axis if the tensor is empty.
    last = ints(len(layer.layer.input.shape or ()) - 1)
    largest = op("ReduceMax", op("Abs", source) if plan.lower_bound is None else source, last)
    scale = op("Mul", largest, np.float32(1 / plan.positive_levels))
    return op("Max", scale, np.float32(plan.least_scale))


def round_input(node: ir.Node, index: int, plan: ActivationPlan) -> None:
    node.replace_input_with(index, build_pair(Builder(node), operand(node, index), plan))


def surround_region(region: list[IntegerOp], ranges: dict[ir.Value, ActivationPlan]) -> None:
    """Put a pair on every input and output of the region's operators.

    The new nodes are out of order until the graph is next sorted.
    """
    restored: dict[ir.Value, ir.Value] = {}
    for op in region:
        builder, output = Builder(op.node), ranges[op.output]
        for index, value in enumerate(op.inputs):
            # Float readers of a float tensor keep the exact one.
            if value not in restored:
                restored[value] = build_pair(builder, value, ranges[value])
            op.node.replace_input_with(index, restored[value])
        levels, *parameters = build_quantize(builder, op.output, output)
        restored[op.output] = builder.op("DequantizeLinear", levels, *parameters)
        replace(op.output, restored[op.output])
        source = op.node.outputs[0]
        if op.rectifier and output.spec and output.spec.symmetric:
            # The range holds negative numbers, so the rectifier stays. With a pair before it,
            # which changes no result, the operator can still run in integers.
            round_input(op.rectifier, 0, output)
            source = op.output
        # The replacement also reached the pair's own input.
        quantize = levels.producer()
        assert quantize is not None
        quantize.replace_input_with(0, source)


def shield_signed_tensors(model: ir.Model) -> None:
    """Keep signed pairs away from the reshapes that follow them.

    From opset 21, ONNX Runtime on x86 cannot load a signed pair that is followed by a reshape.

    It copies the pair past the reshape, and makes only half of the copy unsigned. A Mul that
    applies the scale in its place keeps the two apart.
    """
    for node in list(model.graph) if model.opset_imports[""] > 20 else ():
        restore = is_op(node, *_PAIRS_PASS) and produced_by(node.inputs[0], "DequantizeLinear")
        if restore and not sole_reader(node.outputs[0], "QuantizeLinear"):
            _shield(node, restore)


def shield_pooling(graph: ir.Graph) -> None:
    """Keep the runtime from fusing a pooling that its integer kernel would get wrong."""
    for node in [node for node in graph if pools_only_in_float(node)]:
        if restore := produced_by(node.inputs[0], "DequantizeLinear"):
            _shield(node, restore)


def shield_shuffles(graph: ir.Graph) -> None:
    """Keep the runtime from moving a pair across transposes, which are ten times slower on bytes.

    A single transpose is left, since it may cancel against the layout of the integer convolutions.
    """
    for node in [node for node in graph if is_op(node, "Reshape", "Transpose")]:
        if produced_by(node.inputs[0], "Reshape", "Transpose"):
            continue
        chain = [node]
        while later := sole_reader(chain[-1].outputs[0], "Reshape", "Transpose"):
            chain.append(later)
        if sum(is_op(link, "Transpose") for link in chain) < 2:
            continue
        if restore := produced_by(node.inputs[0], "DequantizeLinear"):
            _shield(node, restore)
        if quantize := sole_reader(chain[-1].outputs[0], "QuantizeLinear"):
            builder, (source, scale, *_) = Builder(quantize), quantize.inputs
            quantize.replace_input_with(0, builder.op("Div", source, scale))
            quantize.replace_input_with(1, builder.constant(np.float32(1)))


def _shield(node: ir.Node, restore: ir.Node) -> None:
    op, (levels, scale, *zero_point) = Builder(node).op, restore.inputs
    unscaled = op("DequantizeLinear", levels, np.float32(1), *zero_point)
    node.replace_input_with(0, op("Mul", unscaled, scale))


def meets_a_fork(node: ir.Node) -> bool:
    """Tell whether the rounded input or output of an operator between pairs has several readers."""
    source = operand(node, 0)
    restore = source.producer()
    assert restore is not None
    rounded = readers(node.outputs[0])[0].outputs[0]
    sides = operand(restore, 0), source, rounded, readers(rounded)[0].outputs[0]
    return any(len(value.uses()) + value.is_graph_output() > 1 for value in sides)
