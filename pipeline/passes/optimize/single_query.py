"""Attention for one query, without projecting every token to a key and a value.

For each head, ``q · (X Wₖ)ᵀ = (q Wₖᵀ) · Xᵀ`` and ``p (X Wᵥ) = (p X) Wᵥ``. The weights then multiply
one row for each head instead of one for each token. The key's bias shifts all of a head's scores
alike, so softmax ignores it; the value's bias passes through, because ``p`` sums to one.
"""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    attribute,
    ints,
    is_op,
    operand,
    optional_operand,
    replace,
    sole_reader,
)
from pipeline.graph.linear import Linear, build_linear, find_linears
from pipeline.graph.operators import has_options, head_columns
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each

_TOKENS_PER_HEAD = 4


def single_query(model: ir.Model, probes: Probes) -> Outcome:
    linears = {linear.output: linear for linear in find_linears(model.graph)}
    attentions = (node for node in model.graph if is_op(node, "Attention"))
    return at_each(attentions, lambda node: _rewrite(node, linears, probes))


def _rewrite(attention: ir.Node, linears: dict[ir.Value, Linear], probes: Probes) -> bool:
    query, heads = operand(attention, 0), attribute(attention, "q_num_heads")
    if not heads or any(probe.shape(query)[1] != 1 for probe in probes):
        return False
    if has_options(attention) or optional_operand(attention, 3) is not None:
        raise Decline("the attention has a mask, grouped heads or other options")
    key, value = (linears.get(operand(attention, index)) for index in (1, 2))
    if not (key and value and sole_reader(key.output) and sole_reader(value.output)):
        raise Decline("the keys and values are not projections that only this attention reads")
    if probes[0].shape(key.output)[1] < _TOKENS_PER_HEAD * heads:
        raise Decline("there are too few tokens for it to save work")

    builder = Builder(attention)
    scale = np.float32(attribute(attention, "scale"))
    queries = builder.op("Mul", query, head_columns(heads, len(key.bias)) * scale)
    no_bias = np.zeros(len(key.weight), np.float32)
    queries = build_linear(builder, queries, key.weight.T, no_bias, key.name)
    scores = builder.op("MatMul", queries, builder.op("Transpose", key.input, perm=[0, 2, 1]))
    mixed = builder.op("MatMul", builder.op("Softmax", scores, axis=-1), value.input)
    values = build_linear(builder, mixed, value.weight, value.bias, value.name)
    own_columns = builder.op("Mul", values, head_columns(heads, len(value.bias)))
    replace(attention.outputs[0], builder.op("ReduceSum", own_columns, ints(1)))
    return True
