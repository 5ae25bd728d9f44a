"""Write a 1-D convolution between float operators as a MatMul, with the channels last.

``y[t] = concat(x[t · stride + k · dilation] for each tap k) @ W``. As a linear layer it can be
quantized with a scale for each frame. An integer convolution has one scale for a whole recording,
and rounds its result too, which drowns the quiet frames. Pointwise operators are moved inside the
transposes, so that those between two layers cancel.
"""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    attribute,
    constant,
    ints,
    is_op,
    nodes_behind,
    operand,
    optional_operand,
    replace,
    scalar,
    sole_reader,
)
from pipeline.graph.linear import build_linear
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each

_SWAP = [0, 2, 1]
_POINTWISE = ("Gelu", "Erf", "Sigmoid", "Tanh", "Mul", "Div", "Add")
_FEWEST_CHANNELS = 64
# Each frame is copied once for each window that holds it.
_MOST_OVERLAP = 3


def frame_product(model: ir.Model, probes: Probes) -> Outcome:
    outcome = at_each((node for node in model.graph if is_op(node, "Conv")), _rewrite)
    for node in [node for node in model.graph if outcome.applied and _is_swap(node)]:
        if _was_swapped(source := operand(node, 0)):
            replace(node.outputs[0], _channels_last(source, Builder(node), {}))
    return outcome


def _rewrite(conv: ir.Node) -> bool:
    weight, source = constant(conv.inputs[1]), operand(conv, 0)
    if weight is None or weight.ndim != 3 or weight.dtype != np.float32:
        return False
    width, channels, taps = weight.shape
    (stride,), (dilation,) = (attribute(conv, name, (1,)) for name in ("strides", "dilations"))
    is_after_gelu = any(is_op(node, "Gelu", "Erf") for node in nodes_behind([source], _is_inside))
    if min(width, channels) < _FEWEST_CHANNELS or attribute(conv, "group", 1) != 1:
        return False
    # Elsewhere, as between ReLUs, integer convolutions hand their results straight on.
    is_first_before_gelu = source.is_graph_input() and sole_reader(conv.outputs[0], "Gelu")
    if not (is_after_gelu or is_first_before_gelu or (taps == 1 and _was_swapped(source))):
        return False
    addend = optional_operand(conv, 2)
    bias = np.zeros(width, np.float32) if addend is None else constant(addend)
    if bias is None or attribute(conv, "auto_pad", "NOTSET").startswith("SAME"):
        raise Decline("its bias or its padding is not constant")
    if taps > _MOST_OVERLAP * stride:
        raise Decline("its windows overlap too much")

    builder, op = Builder(conv), Builder(conv).op
    frames = _channels_last(source, builder, {})
    if any(pads := attribute(conv, "pads", ())):
        frames = op("Pad", frames, ints(0, pads[0], 0, 0, pads[1], 0))
    if taps > 1 or stride > 1:
        length = op("Gather", op("Shape", frames), np.int64(1))
        end = op("Sub", length, np.int64((taps - 1) * dilation))
        starts = op("Unsqueeze", op("Range", np.int64(0), end, np.int64(stride)), ints(1))
        windows = op("Gather", frames, op("Add", starts, ints(*range(taps)) * dilation), axis=1)
        frames = op("Reshape", windows, ints(0, 0, taps * channels))
    name, conv.name = str(conv.name), None
    result = build_linear(builder, frames, weight.T.reshape(-1, width), bias, name)
    replace(conv.outputs[0], op("Transpose", result, perm=_SWAP))
    return True


def _is_inside(node: ir.Node) -> bool:
    """Tell whether a node is a part of an activation function. The Add of a shortcut is not."""
    has_number = any(scalar(value) is not None for value in node.inputs)
    return is_op(node, *_POINTWISE) and (has_number or not is_op(node, "Add"))


def _is_swap(node: ir.Node | None) -> bool:
    return node is not None and is_op(node, "Transpose") and [*attribute(node, "perm", ())] == _SWAP


def _was_swapped(value: ir.Value | None) -> bool:
    """Tell whether a value is computed pointwise from tensors that had their channels last."""
    node = value.producer() if value else None
    if node is None or not _is_inside(node):
        return _is_swap(node)
    return all(scalar(item) is not None or _was_swapped(item) for item in node.inputs)


def _channels_last(value: ir.Value, builder: Builder, made: dict[ir.Value, ir.Value]) -> ir.Value:
    node = value.producer()
    if node is None or not _was_swapped(value):
        return value if scalar(value) is not None else builder.op("Transpose", value, perm=_SWAP)
    if _is_swap(node):
        return operand(node, 0)
    if value not in made:
        inputs = [_channels_last(item, builder, made) for item in node.inputs if item]
        attributes = {name: item.value for name, item in node.attributes.items()}
        made[value] = builder.op(node.op_type, *inputs, **attributes)
    return made[value]
