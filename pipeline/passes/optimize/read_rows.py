"""Compute only the rows that are read.

``f(x)[rows] = f(x[rows])`` when ``f`` treats each row alone. A classifier reads one token, so the
selection moves up through the last layer, until only its keys and values need every token.
"""

import onnx_ir as ir

from pipeline.graph.edit import Builder, attribute, constant, ints, is_op, operand, replace
from pipeline.graph.layout import only_moves, slices
from pipeline.graph.operators import ELEMENTWISE, NORMS
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each

_MOST_ROWS = 8
# Counted from the end, so that it survives broadcasting.
_TOKEN_AXIS = -2
_END = 2**31 - 1

Rows = tuple[int, ...]


def read_rows(model: ir.Model, probes: Probes) -> Outcome:
    selections = {node: found for node in model.graph if (found := _selection(node, probes))}
    wanted: dict[tuple[ir.Node, int], Rows] = {(n, 0): d for n, d in selections.items()}
    narrowed: dict[ir.Value, Rows] = {}
    for node in reversed(model.graph):
        demand = _joint_demand(node.outputs[0], wanted) if len(node.outputs) == 1 else None
        if demand and (inputs := _row_wise_inputs(node, probes)):
            narrowed[node.outputs[0]] = demand
            wanted |= {(node, index): demand for index in inputs}

    def rows_of(value: ir.Value, demand: Rows, before: ir.Node) -> ir.Value:
        held = narrowed.get(value)
        if held == demand:
            return value
        rows = [held.index(row) for row in demand] if held else demand
        return Builder(before).op("Gather", value, ints(*rows), axis=_TOKEN_AXIS)

    def reselect(node: ir.Node) -> None:
        source, demand = operand(node, 0), selections[node]
        if source not in narrowed:
            raise Decline("other rows are read too, or the rows depend on each other")
        result = rows_of(source, demand, node)
        if len(probes[0].shape(node.outputs[0])) < len(probes[0].shape(source)):
            result = Builder(node).op("Squeeze", result, ints(_TOKEN_AXIS))
        replace(node.outputs[0], result)

    for (node, index), demand in wanted.items():
        if node not in selections:
            node.replace_input_with(index, rows_of(operand(node, index), demand, node))
    for value in narrowed:
        value.shape = None
    return at_each(selections, reselect)


def _selection(node: ir.Node, probes: Probes) -> Rows | None:
    """Return the few fixed tokens that a Gather or Slice takes from ``[batch, tokens, width]``."""
    if not is_op(node, "Gather", "Slice") or not only_moves(node):
        return None
    shapes = [probe.shape(operand(node, 0)) for probe in probes]
    if len(shapes[0]) != 3 or constant(node.inputs[0]) is not None:
        return None
    if is_op(node, "Gather"):
        index = constant(node.inputs[1])
        if index is None or index.ndim > 1:
            return None
        axis, rows = attribute(node, "axis", 0), tuple(index.reshape(-1).tolist())
    else:
        (axis, window), *others = slices(node)
        # A longer range could be cut short by a short sequence; a Gather would fail there.
        is_last = window.start == -1 and window.stop >= _END
        if others or window.step != 1 or not (is_last or (window.start, window.stop) == (0, 1)):
            return None
        rows = (window.start,)
    few = 0 < len(rows) <= _MOST_ROWS and len(rows) < shapes[0][axis]
    return rows if few and axis in (1, _TOKEN_AXIS) else None


def _joint_demand(value: ir.Value, wanted: dict[tuple[ir.Node, int], Rows]) -> Rows | None:
    demands = [wanted.get((node, index)) for node, index in value.uses()]
    if value.is_graph_output() or not demands or None in demands:
        return None
    return tuple(sorted({row for rows in demands for row in rows or ()}))


def _row_wise_inputs(node: ir.Node, probes: Probes) -> list[int]:
    """Return the inputs whose rows map one to one onto the output's, or none if rows interact."""

    def has_rows(index: int) -> bool:
        value = node.inputs[index]
        shapes = [probe.shape(value) for probe in probes] if value is not None else []
        return any(len(shape) > 1 and shape[_TOKEN_AXIS] != 1 for shape in shapes)

    present = [index for index in range(len(node.inputs)) if has_rows(index)]
    last_axis = (-1, len(probes[0].shape(node.outputs[0])) - 1)
    if is_op(node, *ELEMENTWISE):
        return present
    if is_op(node, *NORMS, "Softmax"):
        return present if attribute(node, "axis", -1) in last_axis else []
    if is_op(node, "ReduceMean"):
        axes = constant(node.inputs[1]) if len(node.inputs) > 1 else attribute(node, "axes")
        over_channels = axes is not None and len(axes) == 1 and axes[0] in last_axis
        return [0] if over_channels and attribute(node, "keepdims", 1) else []
    if is_op(node, "MatMul"):
        return [0] if 0 in present and len(probes[0].shape(operand(node, 1))) > 1 else []
    if is_op(node, "Attention") and not attribute(node, "is_causal", 0) and len(node.inputs) <= 4:
        return [index for index in present if index in (0, 3)]  # the query and the mask
    return []
