"""``EmbeddingBag`` without a Loop.

The exporter pools one bag in each iteration. Instead, mark where each bag starts, and the running
count of marks is the bag of every id; one scatter then adds each row to its bag.
"""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, constant, ints, is_op, operand, produced_by, replace
from pipeline.passes.optimize.clean_attention import possible_values
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each


def embedding_bags(model: ir.Model, probes: Probes) -> Outcome:
    joins = (node for node in model.graph if is_op(node, "ConcatFromSequence"))
    return at_each(joins, _rewrite)


def _rewrite(join: ir.Node) -> bool:
    loop = produced_by(join.inputs[0], "Loop")
    if loop is None:
        return False
    body = list(loop.attributes["body"].as_graph().all_nodes())
    kinds = {node.op_type for node in body}
    sliced = dict.fromkeys(operand(node, 0) for node in body if is_op(node, "Slice"))
    outer = [value for value in sliced if value.graph is loop.graph]
    if len(outer) != 2 or "ReduceSum" not in kinds or kinds & {"Loop", "ReduceMax"}:
        raise Decline("the loop is not a sum or mean of bags without a padding index")
    offsets, rows = outer
    lookup, weights = _lookup(rows)
    embedding = constant(lookup.inputs[0])
    if embedding is None or embedding.ndim != 2 or embedding.dtype != np.float32:
        raise Decline("the table is not a constant float32 matrix")

    op = Builder(loop).op
    ids = op("Cast", operand(lookup, 1), to=ir.DataType.INT64)
    offsets = op("Cast", offsets, to=ir.DataType.INT64)
    # Gather rejects an id past the end, but would count a negative one back from it.
    ids = op("Where", op("Less", ids, np.int64(0)), np.int64(len(embedding)), ids)
    rows = op("Gather", lookup.inputs[0], ids)
    if weights is not None:
        rows = op("Mul", rows, weights)
    marks = op("Expand", np.int64(0), op("Add", op("Shape", ids), np.int64(1)))
    ones = op("Expand", np.int64(1), op("Shape", offsets))
    marks = op("ScatterElements", marks, offsets, ones, reduction="add")
    bags = op("Slice", op("CumSum", marks, np.int64(0)), ints(0), ints(-1))
    bags = op("Expand", op("Unsqueeze", bags, ints(1)), op("Shape", rows))
    # A spare bag at each end takes any ids before the first offset or after the last.
    count = op("Add", op("Shape", offsets), np.int64(1))
    shape = op("Concat", count, ints(embedding.shape[1]), axis=0)
    sums = op("ScatterElements", op("Expand", np.float32(0), shape), bags, rows, reduction="add")
    pooled = op("Slice", sums, ints(1), ints(-1))
    if "ReduceMean" in kinds:
        ends = op("Slice", offsets, ints(1), op("Shape", offsets))
        sizes = op("Max", op("Sub", ends, op("Slice", offsets, ints(0), ints(-1))), np.int64(1))
        sizes = op("Cast", op("Unsqueeze", sizes, ints(1)), to=ir.DataType.FLOAT)
        pooled = op("Div", pooled, sizes)
    replace(join.outputs[0], pooled)
    return True


def _lookup(rows: ir.Value) -> tuple[ir.Node, ir.Value | None]:
    """Return the Gather behind the rows, and their per-sample weights unless those are all 1."""
    weights = None
    if mul := produced_by(rows, "Mul"):
        rows, weights = operand(mul, 0), operand(mul, 1)
    if not (gather := produced_by(rows, "Gather")):
        raise Decline("the loop does not pool the rows of a table")
    return gather, None if weights is None or possible_values(weights) == {1} else weights
