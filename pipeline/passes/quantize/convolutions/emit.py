"""Writing the standard QuantizeLinear and DequantizeLinear pairs that a runtime fuses."""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, is_op, operand, produced_by, readers, replace, sole_reader
from pipeline.passes.quantize.activations import Static
from pipeline.passes.quantize.convolutions.layer import Convolution
from pipeline.passes.quantize.convolutions.region import Kernel
from pipeline.passes.quantize.convolutions.rounding import Int8Convolution
from pipeline.passes.quantize.formats import Format

_PAIRS_PASS = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")


def write_parameters(
    layer: Convolution, rounded: Int8Convolution, input_step: float, form: Format
) -> None:
    builder = Builder(layer.node)
    layer.set_parameters(*build_parameters(builder, layer.name, rounded, input_step, form))


def build_parameters(
    builder: Builder, name: str, rounded: Int8Convolution, input_step: float, form: Format
) -> tuple[ir.Value, ir.Value]:
    has_float_bias = form.target == "tensorrt"
    weight = builder.constant(form.weights.stored(rounded.weight), f"{name}.weight")
    bias = builder.constant(rounded.float_bias if has_float_bias else rounded.bias, f"{name}.bias")
    scales = form.weights.stored_scales(rounded.scales)
    zero_points = form.weights.zero_points(rounded.scales)
    weight = builder.op("DequantizeLinear", weight, scales, zero_points, axis=0)
    if not has_float_bias:
        bias = builder.op("DequantizeLinear", bias, scales * np.float32(input_step), axis=0)
    return weight, bias


def write_for_tensorrt(kernels: list[Kernel], ranges: dict[ir.Value, Static]) -> None:
    """Only each convolution's input, and the shortcut that is added to its result.

    TensorRT fuses a convolution with the addition, activation and rounding that follow it, and a
    pair on its output would stop that.
    """
    convolved = {k.output for k in kernels if is_op(k.node, "Conv") and not k.rectifier}
    for kernel in kernels:
        if is_op(kernel.node, "Conv"):
            _round_input(kernel.node, 0, ranges[kernel.inputs[0]])
        elif is_op(kernel.node, "Add"):
            fused = [x for x in kernel.inputs if x in convolved and sole_reader(x)]
            if fused and len(set(kernel.inputs)) == 2:
                shortcut = 1 - kernel.inputs.index(fused[0])
                _round_input(kernel.node, shortcut, ranges[kernel.inputs[shortcut]])


def write_activations(
    kernels: list[Kernel], ranges: dict[ir.Value, Static], symmetric: bool
) -> None:
    """The new nodes are out of order until the graph is next sorted."""
    restored: dict[ir.Value, ir.Value] = {}
    for kernel in kernels:
        builder = Builder(kernel.node)
        for index, value in enumerate(kernel.inputs):
            # Float readers of a float tensor keep the exact one.
            if value not in restored:
                quantize, restored[value] = _pair(builder, ranges[value])
                quantize.replace_input_with(0, value)
            kernel.node.replace_input_with(index, restored[value])
        quantize, restored[kernel.output] = _pair(builder, ranges[kernel.output])
        replace(kernel.output, restored[kernel.output])
        if symmetric and kernel.rectifier:
            # The range holds negative numbers, so the rectifier stays. With a pair before it,
            # which changes no result, the operator can still run in integers.
            _round_input(kernel.rectifier, 0, ranges[kernel.output])
            quantize.replace_input_with(0, kernel.output)
        else:
            quantize.replace_input_with(0, kernel.node.outputs[0])


def shield_signed_tensors(graph: ir.Graph) -> None:
    """From opset 21, ONNX Runtime on x86 cannot load a signed pair that is followed by a reshape.

    It copies the pair past the reshape, and makes only half of the copy unsigned. A Mul that
    applies the scale in its place keeps the two apart.
    """
    for node in list(graph):
        restore = produced_by(node.inputs[0], "DequantizeLinear") if node.inputs else None
        if (
            restore
            and is_op(node, *_PAIRS_PASS)
            and not sole_reader(node.outputs[0], "QuantizeLinear")
        ):
            op, (levels, scale, zero_point) = Builder(node).op, restore.inputs
            unscaled = op("DequantizeLinear", levels, np.float32(1), zero_point)
            node.replace_input_with(0, op("Mul", unscaled, scale))


def meets_a_fork(layer: Convolution) -> bool:
    """Whether the written layer's rounded input or output has several readers."""
    source = operand(layer.node, 0)
    restore = source.producer()
    assert restore is not None
    rounded = readers(layer.node.outputs[0])[0].outputs[0]
    sides = operand(restore, 0), source, rounded, readers(rounded)[0].outputs[0]
    return any(len(value.uses()) + value.is_graph_output() > 1 for value in sides)


def _round_input(node: ir.Node, index: int, scheme: Static) -> None:
    quantize, restored = _pair(Builder(node), scheme)
    quantize.replace_input_with(0, node.inputs[index])
    node.replace_input_with(index, restored)


def _pair(builder: Builder, scheme: Static) -> tuple[ir.Node, ir.Value]:
    """A QuantizeLinear that has no input yet, and the value restored from it."""
    scale = builder.constant(np.float32(scheme.step))
    zero_point = builder.constant(np.array(scheme.zero_point, scheme.dtype))
    quantize = builder.node("QuantizeLinear", [None, scale, zero_point], 1)
    return quantize, builder.op("DequantizeLinear", quantize.outputs[0], scale, zero_point)
