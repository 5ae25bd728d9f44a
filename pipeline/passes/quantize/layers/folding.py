"""Where ``(x - shift) / scale`` per channel can be had for free, by changing x's producer."""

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
from pipeline.graph.operators import NORMS
from pipeline.passes.quantize.activations import Smoothing
from pipeline.passes.quantize.layers.linear import LinearLayer


@dataclass(frozen=True)
class NormFold:
    places: list[tuple[ir.Node, int]]
    """The inputs that hold the gain and, if there is one, the offset."""

    @property
    def can_shift(self) -> bool:
        return len(self.places) == 2

    def apply(self, smoothing: Smoothing) -> None:
        shifts = np.float32(0), smoothing.shift
        for (node, index), shift in zip(self.places, shifts, strict=False):
            changed = (np.asarray(constant(node.inputs[index])) - shift) / smoothing.scale
            node.replace_input_with(index, Builder(node).constant(changed, "smoothed"))


@dataclass(frozen=True)
class ColumnFold:
    producer: LinearLayer
    columns: slice
    can_shift: bool


Fold = NormFold | ColumnFold
Producers = dict[ir.Value, LinearLayer]


def origin(value: ir.Value) -> ir.Value:
    """Return the tensor that ``value`` takes its rows from."""
    while (node := value.producer()) and keeps_channels(node):
        value = operand(node, 0)
    return value


def keeps_channels(node: ir.Node) -> bool:
    if is_op(node, "Gather"):
        shape = operand(node, 0).shape
        from_end = attribute(node, "axis", 0) - (len(shape) if shape is not None else 0)
        return attribute(node, "axis", 0) < -1 or (attribute(node, "axis", 0) >= 0 > from_end + 1)
    axes = constant(optional_operand(node, 1)) if is_op(node, "Squeeze") else None
    return axes is not None and bool((axes < -1).all())


def find_fold(group: list[LinearLayer], producers: Producers) -> Fold | None:
    """Find the producer that can take a group's smoothing for free, if there is one.

    ``group`` holds the layers that read one origin; ``producers`` those that may change.
    """
    source, width = origin(group[0].input), group[0].width
    if not _feeds_only(source, {layer.node for layer in group}):
        return None
    return _into_norm(source, width) or _into_columns(source, width, producers)


def _feeds_only(value: ir.Value, layers: set[ir.Node]) -> bool:
    return not value.is_graph_output() and all(
        node in layers or (keeps_channels(node) and _feeds_only(node.outputs[0], layers))
        for node in readers(value)
    )


def _into_norm(value: ir.Value, width: int) -> Fold | None:
    """Fold into a normalization's gain and offset, or into an older exporter's Mul and Add."""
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
    return NormFold(places)


def _into_columns(value: ir.Value, width: int, producers: Producers) -> Fold | None:
    """Fold into an earlier layer's columns, through attention's values, a ReLU or a gate."""
    can_shift, start = True, 0
    if (flat := _rows_behind(value)) and (node := produced_by(flat, "Flatten")):
        # remove_padding packs attention's result.
        is_packed = attribute(node, "axis") == 2 and produced_by(node.inputs[0], "Attention")
        value = operand(node, 0) if is_packed and sole_reader(operand(node, 0)) else value
    while value not in producers:
        node = value.producer()
        if node is not None and is_op(node, "Attention") and _mixes_values_only(node):
            # Attention weights sum to one, so a shift passes too, unless a mask can zero a row.
            can_shift &= len(node.inputs) == 3
            value = operand(node, 2)
        elif node is not None and (rows := _rows_behind(value)):
            value = rows  # remove_padding unpacks attention's inputs
        elif node is not None and is_op(node, "Relu"):
            can_shift, value = False, operand(node, 0)
        elif node is not None and is_op(node, "Mul") and (gated := _gated(node, producers)):
            can_shift, value = False, gated
        elif node is not None and is_op(node, "Split") and attribute(node, "axis") == -1:
            widths = constant(optional_operand(node, 1))
            if widths is None or widths[node.outputs.index(value)] < width:
                return None
            start += int(widths[: node.outputs.index(value)].sum())
            value = operand(node, 0)
        else:
            return None
        if not sole_reader(value) or sum(use.node is node for use in value.uses()) > 1:
            return None
    fits = producers[value].matrix.shape[-1] >= start + width
    return ColumnFold(producers[value], slice(start, start + width), can_shift) if fits else None


def _gated(mul: ir.Node, producers: Producers) -> ir.Value | None:
    """Return the up projection's side of ``gate · up``."""
    sides = (operand(mul, index) for index in (1, 0))
    return next((x for x in sides if x in producers or produced_by(x, "Split")), None)


def _rows_behind(value: ir.Value) -> ir.Value | None:
    """Return the tensor whose rows ``value`` picks, if nothing else reads that."""
    node = produced_by(value, "Gather")
    is_sole = node is not None and attribute(node, "axis", 0) == 0 and sole_reader(operand(node, 0))
    return operand(node, 0) if node and is_sole else None


def _mixes_values_only(attention: ir.Node) -> bool:
    heads = attribute(attention, "q_num_heads")
    plain = len(attention.inputs) <= 4 and len(attention.outputs) == 1
    return plain and heads is not None and heads == attribute(attention, "kv_num_heads")
