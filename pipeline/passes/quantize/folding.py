"""Where ``(x - shift) / scale`` per channel can be had for free, by changing x's producer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    attribute,
    constant,
    is_op,
    operand,
    optional_operand,
    produced_by,
    readers,
    sole_reader,
    with_constant,
)
from pipeline.graph.linear import Linear
from pipeline.graph.operators import NORMS


@dataclass(frozen=True)
class Fold:
    apply: Callable[[np.ndarray, np.ndarray], None]
    """Takes the shift and the scale."""
    can_shift: bool
    producer: Linear | None = None
    """The earlier layer whose columns it changes, if it is not into a normalization."""


def origin(value: ir.Value) -> ir.Value:
    """The tensor that ``value`` takes its rows from."""
    while (node := value.producer()) and _keeps_channels(node):
        value = operand(node, 0)
    return value


def _keeps_channels(node: ir.Node) -> bool:
    if is_op(node, "Gather"):
        shape = operand(node, 0).shape
        from_end = attribute(node, "axis", 0) - (len(shape) if shape is not None else 0)
        return attribute(node, "axis", 0) < -1 or (attribute(node, "axis", 0) >= 0 > from_end + 1)
    axes = constant(optional_operand(node, 1)) if is_op(node, "Squeeze") else None
    return axes is not None and bool((axes < -1).all())


def find_fold(group: list[Linear], by_output: dict[ir.Value, Linear]) -> Fold | None:
    """``group`` holds the layers that read one origin; ``by_output`` holds every layer."""
    source, width = origin(group[0].input), len(group[0].weight)
    if not _feeds_only(source, {linear.node for linear in group}):
        return None
    return _into_norm(source, width) or _into_product(source, width, by_output)


def _feeds_only(value: ir.Value, layers: set[ir.Node]) -> bool:
    return not value.is_graph_output() and all(
        node in layers or (_keeps_channels(node) and _feeds_only(node.outputs[0], layers))
        for node in readers(value)
    )


def _into_norm(value: ir.Value, width: int) -> Fold | None:
    """A normalization's gain and offset, or the Mul and Add that older exporters write."""
    places: list[tuple[ir.Node, int]]
    if norm := produced_by(value, *NORMS):
        places = [(norm, index) for index in (1, 2) if optional_operand(norm, index) is not None]
    else:
        add = produced_by(value, "Add")
        pair = with_constant(add) if add else None
        mul = produced_by(pair[0] if pair else value, "Mul")
        if mul is None or (pair and not sole_reader(pair[0])):
            return None
        nodes = [mul, add] if add and pair else [mul]
        places = [(node, int(constant(node.inputs[1]) is not None)) for node in nodes]
    if any(getattr(constant(n.inputs[index]), "shape", None) != (width,) for n, index in places):
        return None

    def apply(shift: np.ndarray, scale: np.ndarray) -> None:
        for (node, index), offset in zip(places, (np.float32(0), shift), strict=False):
            changed = (np.asarray(constant(node.inputs[index])) - offset) / scale
            node.replace_input_with(index, Builder(node).constant(changed, "smoothed"))

    return Fold(apply, can_shift=len(places) == 2)


def _into_product(value: ir.Value, width: int, by_output: dict[ir.Value, Linear]) -> Fold | None:
    """Columns of an earlier layer, reached through attention's values or a ReLU."""
    can_shift, start = True, 0
    while value not in by_output:
        node = value.producer()
        if node is not None and is_op(node, "Attention") and _mixes_values_only(node):
            # Attention weights sum to one, so a shift passes too, unless a mask can zero a row.
            can_shift &= len(node.inputs) == 3
            value = operand(node, 2)
        elif node is not None and is_op(node, "Relu"):
            can_shift, value = False, operand(node, 0)
        elif node is not None and is_op(node, "Split") and attribute(node, "axis") == -1:
            widths = constant(optional_operand(node, 1))
            if widths is None:
                return None
            start += int(widths[: node.outputs.index(value)].sum())
            value = operand(node, 0)
        else:
            return None
        if not sole_reader(value) or sum(use.node is node for use in value.uses()) > 1:
            return None
    producer, columns = by_output[value], slice(start, start + width)

    def apply(shift: np.ndarray, scale: np.ndarray) -> None:
        producer.weight, producer.bias = producer.weight.copy(), producer.bias.copy()
        producer.weight[:, columns] /= scale
        producer.bias[columns] = (producer.bias[columns] - shift) / scale

    return Fold(apply, can_shift, producer)


def _mixes_values_only(attention: ir.Node) -> bool:
    heads = attribute(attention, "q_num_heads")
    plain = len(attention.inputs) <= 4 and len(attention.outputs) == 1
    return plain and heads is not None and heads == attribute(attention, "kv_num_heads")
