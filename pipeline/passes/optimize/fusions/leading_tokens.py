"""``concat(c, x) + p = pad(x) + (pad(c) + p)`` for constant tokens ``c``, such as a class token.

The constant is then broadcast, so the CPU no longer works out a shape to expand it to.
"""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    attribute,
    constant,
    ints,
    is_op,
    operand,
    produced_by,
    replace,
    sole_reader,
    with_constant,
)
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each


def leading_tokens(model: ir.Model, probes: Probes) -> Outcome:
    joins = (node for node in reversed(model.graph) if is_op(node, "Concat"))
    return at_each(joins, lambda join: _rewrite(join, probes))


def _rewrite(join: ir.Node, probes: Probes) -> bool:
    result, others = join.outputs[0], operand(join, -1)
    spreads = [produced_by(value, "Expand") for value in join.inputs[:-1]]
    tokens = [x for node in spreads if node and (x := constant(node.inputs[0])) is not None]
    is_tokens = len(probes[0].shape(result)) == 3 and attribute(join, "axis") in (1, -2)
    if not (is_tokens and tokens and len(tokens) == len(spreads)):
        return False
    add = sole_reader(result, "Add")
    pair, (_, count, width) = add and with_constant(add), probes[0].shape(result)
    if not (add and pair and pair[1].shape == (1, count, width)):
        raise Decline("no constant with a row for each token is added next")
    shapes = [(1, *probes[0].shape(operand(join, index))[1:]) for index in range(len(tokens))]
    if any(x.shape != shape for x, shape in zip(tokens, shapes, strict=True)):
        raise Decline("the tokens are expanded over more than the batch")
    leading, table, op = np.concatenate(tokens, axis=1), pair[1].copy(), Builder(add).op
    table[:, : leading.shape[1]] += leading
    padded = op("Pad", others, ints(0, leading.shape[1], 0, 0, 0, 0))
    replace(add.outputs[0], op("Add", padded, table))
    return True
