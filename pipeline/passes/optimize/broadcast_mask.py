"""Build a padding mask by broadcasting.

transformers writes it as ``(query >= 0) & mask[sample, key]`` over three ranges of indices. That
takes some twenty nodes, which on a short text take as long as a layer.
"""

import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    attribute,
    ints,
    is_op,
    operand,
    produced_by,
    replace,
    scalar,
)
from pipeline.passes.optimize.clean_attention import possible_values
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each


def broadcast_mask(model: ir.Model, probes: Probes) -> Outcome:
    return at_each((node for node in model.graph if is_op(node, "And")), lambda n: _at(n, probes))


def _at(both: ir.Node, probes: Probes) -> bool:
    lookup = produced_by(both.inputs[1], "GatherND")
    if (
        not lookup
        or attribute(lookup, "batch_dims", 0)
        or len(probes[0].shape(both.outputs[0])) != 4
    ):
        return False
    if possible_values(operand(both, 0)) != {1}:
        raise Decline("it hides more than the padding")
    mask, pair = operand(lookup, 0), produced_by(lookup.inputs[1], "Concat")
    ranges = [_range_behind(x) for x in pair.inputs] if pair else []
    for probe in probes:
        *batch, length = probe.shape(mask)
        wanted = [(*batch, 1, 1, 1), (1, 1, 1, length), (*batch, 1, length, length)]
        if [x and probe.shape(x) for x in (*ranges, both.outputs[0])] != wanted:
            raise Decline("it is not read once at each of its places")
    op = Builder(both).op
    queries = op("Concat", op("Shape", mask, start=1), ints(1), axis=0)
    replace(both.outputs[0], op("Expand", op("Unsqueeze", mask, ints(1, 2)), queries))
    return True


def _range_behind(indices: ir.Value | None) -> ir.Value | None:
    """Return the range ``0, 1, …`` over an axis that the indices are broadcast from, if any."""
    column = produced_by(indices, "Unsqueeze")
    if not (spread := column and produced_by(column.inputs[0], "Expand")):
        return None
    value = operand(spread, 0)
    while node := produced_by(value, "Unsqueeze"):
        value = operand(node, 0)
    node = produced_by(value, "Range")
    if not node or (scalar(node.inputs[0]), scalar(node.inputs[2])) != (0, 1):
        return None
    length = produced_by(node.inputs[1], "Squeeze")
    return operand(spread, 0) if length and produced_by(length.inputs[0], "Shape") else None
