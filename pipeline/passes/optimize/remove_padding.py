"""Skip the padded tokens of a batch.

Operators that treat each token alone run on one ``[tokens, width]`` matrix of the real tokens. The
others, such as attention, get ``[batch, length, width]`` back, where a padded position repeats the
kept token before it; the mask hides it there as it hid the padding.

Two kinds of masked token are kept, because outputs depend on them: the first of each sample, which
classifiers read even under left padding, and all those of a fully masked sample.
"""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, ints, is_op, readers
from pipeline.graph.masks import attention_masks
from pipeline.passes.optimize.rewrite import Outcome, Probes, at_each
from pipeline.passes.optimize.token_rows import TokenRows


def remove_padding(model: ir.Model, probes: Probes) -> Outcome:
    return at_each(attention_masks(model.graph)[:1], lambda _: _pack(model.graph, probes))


def _pack(graph: ir.Graph, probes: Probes) -> None:
    rows = TokenRows(graph, probes)

    def is_packed(node: ir.Node) -> bool:
        # One node unpacks such a Split's input, and it would take one for each part.
        feeds_attention = is_op(node, "Split") and all(map(_is_for_attention, node.outputs))
        return rows.is_row_wise(node) and not feeds_attention

    nodes = rows.region(is_packed)
    builder = Builder(nodes[0])
    kept_rows, positions = _indices(builder, rows.mask)
    rows.rearrange(
        nodes,
        lambda x: builder.node("Gather", [builder.op("Flatten", x, axis=2), kept_rows], 1),
        lambda x: Builder(x.producer()).node("Gather", [x, positions], 1),
    )


def _is_for_attention(value: ir.Value) -> bool:
    return all(is_op(node, "Attention") for node in readers(value))


def _indices(builder: Builder, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return each kept token's place in the flat batch, and each position's row among the kept."""
    op, one, shape = builder.op, np.int64(1), builder.op("Shape", mask)
    real = op("Cast", op("Cast", mask, to=ir.DataType.BOOL), to=ir.DataType.INT64)
    is_empty = op("Sub", one, op("ReduceMax", real, ints(1)))
    others = op("Sub", op("Shape", mask, start=1), one)
    first = op("Pad", ints(1), op("Concat", ints(0), others, axis=0))
    keep = op("Reshape", op("Max", real, is_empty, first), ints(-1))
    positions = op("Reshape", op("Sub", op("CumSum", keep, np.int64(0)), one), shape)
    return op("Reshape", op("NonZero", keep), ints(-1)), positions
