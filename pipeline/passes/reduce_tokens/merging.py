"""Merging tokens after a block's attention, and telling later blocks how large each token is.

A group of tokens with sizes ``sᵢ`` becomes ``Σ sᵢ xᵢ / |Σ sᵢ fᵢ|``, of size ``Σ sᵢ``. A plain mean
would be shorter than its members; the mean of their unit sketches ``f`` shows by how much. Later
attention adds ``log s`` to its scores. As ``exp(q · k + log s) = s · exp(q · k)``, a token then
counts as ``s`` copies of itself, and merging equal tokens changes nothing.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, ints, is_op, operand
from pipeline.passes.reduce_tokens.encoder import Block, Encoder
from pipeline.passes.reduce_tokens.matching import class_attention, members, sketches

_MOST_STRETCH = 2


def token_counts(encoder: Encoder, keep: Sequence[int]) -> list[int]:
    """Return how many tokens really remain after each block."""
    counts = [encoder.tokens]
    for block, wanted in zip(encoder.blocks, keep, strict=True):
        counts.append(counts[-1] if block.stream is None else min(counts[-1], int(wanted)))
    return counts[1:]


def merge_tokens(encoder: Encoder, keep: Sequence[int]) -> None:
    """Merge tokens in the encoder's graph, which then needs tidying."""
    counts = token_counts(encoder, keep)
    _resize(encoder, counts)
    sizes = log_sizes = None
    for block, before, after in zip(
        encoder.blocks, [encoder.tokens, *counts], counts, strict=False
    ):
        if log_sizes is not None:
            _weigh_keys(encoder, block.attention, log_sizes, before)
        if after < before:
            sizes, log_sizes = _merge(encoder, block, sizes, log_sizes, before, after)


def _resize(encoder: Encoder, counts: list[int]) -> None:
    """Correct the places where the graph spells out the number of tokens."""
    for value, place in encoder.places.items():
        if counts[place.block] == encoder.tokens:
            continue
        value.shape = None
        if (node := value.producer()) and is_op(node, "Reshape"):
            *outer, width = encoder.probe.shape(value)
            shape = [-1] * len(outer) + [width]
            if len(outer) == 2:
                shape[place.axis] = counts[place.block]
            node.replace_input_with(1, Builder(node).constant(ints(*shape)))


def _weigh_keys(encoder: Encoder, attention: ir.Node, log_sizes: ir.Value, count: int) -> None:
    op, first = Builder(attention).op, operand(attention, 0)
    if is_op(attention, "Softmax"):
        attention.replace_input_with(0, op("Add", first, log_sizes))
        return
    # The operator broadcasts a mask over the heads, but not over the queries.
    queries = count if first in encoder.places else encoder.probe.shape(first)[1]
    mask = op("Expand", op("Unsqueeze", log_sizes, ints(1)), ints(queries, 1))
    attention.resize_inputs(4)
    attention.replace_input_with(3, mask)


def _merge(
    encoder: Encoder,
    block: Block,
    sizes: ir.Value | None,
    log_sizes: ir.Value | None,
    count: int,
    keep: int,
) -> tuple[ir.Value, ir.Value]:
    """Merge ``count`` tokens into ``keep``, and return the new sizes and their logarithms.

    Sizes are ``[batch, 1, tokens]``, or ``None`` while all are one.
    """
    assert block.stream is not None
    uses = list(block.stream.uses())
    builder = Builder(uses[0].node)
    op = builder.op

    def sized(value: ir.Value) -> ir.Value:
        return value if sizes is None else op("Mul", value, sizes)

    weights = op("Sqrt", sized(class_attention(builder, encoder, block, log_sizes)))
    features = sketches(builder, encoder, block)
    shares = sized(members(builder, features, weights, encoder.leading, count, keep))
    totals = op("ReduceSum", shares, ints(-1))
    lengths = op("ReduceL2", op("MatMul", shares, features), ints(-1))
    lengths = op("Max", lengths, op("Mul", totals, np.float32(1 / _MOST_STRETCH)))
    merged = op("MatMul", op("Div", shares, lengths), block.stream)
    for node, index in uses:
        node.replace_input_with(index, merged)
    totals = op("Reshape", totals, ints(0, 1, keep))
    return totals, op("Log", totals)
