"""Choosing the tokens to keep, and the kept token that each of the others joins.

Token ``i`` stands for ``sᵢ`` patches and gets attention ``aᵢ`` from the class token. Its weight is
``wᵢ = √(aᵢ sᵢ)``, and dropping it costs ``wᵢ · min{1 − fᵢ · fⱼ : wⱼ > wᵢ}``, where ``f`` is a unit
sketch of its key and its stream. In a group of similar tokens only the weightiest has no close,
weightier neighbour, so a single round can drop all the others and still keep the group.
"""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, attribute, ints, operand
from pipeline.graph.operators import head_columns
from pipeline.passes.reduce_tokens.encoder import Block, Encoder

# Similarities need only this many channels of each kind; more cost time and gain nothing.
_SKETCH_WIDTH = 128
_TIE_BREAK = 1e-5
# Makes any difference between two weights outweigh a similarity.
_HUGE = 1e15
# Rounding can put a similarity just above one.
_FARTHEST = np.float32(1.001)
_ABOVE_ANY_SIMILARITY = 3


def class_attention(
    builder: Builder, encoder: Encoder, block: Block, log_sizes: ir.Value | None
) -> ir.Value:
    """Return the first token's attention, summed over the heads, as ``[batch, 1, tokens]``."""
    op, node = builder.op, block.attention
    query, key = operand(node, 0), operand(node, 1)
    heads, width = attribute(node, "q_num_heads"), encoder.probe.shape(query)[2]
    first = op("Gather", query, ints(0), axis=1)
    queries = op("Mul", first, head_columns(heads, width) * np.float32(attribute(node, "scale")))
    scores = op("MatMul", queries, op("Transpose", key, perm=[0, 2, 1]))
    if log_sizes is not None:
        scores = op("Add", scores, log_sizes)
    return op("ReduceSum", op("Softmax", scores, axis=-1), ints(1))


def sketches(builder: Builder, encoder: Encoder, block: Block) -> ir.Value:
    """Return ``f``: each token's key and stream, narrowed by adding channels together."""

    def sketch(value: ir.Value) -> ir.Value:
        width = encoder.probe.shape(value)[2]
        folds = max(n for n in range(1, max(width // _SKETCH_WIDTH, 1) + 1) if width % n == 0)
        if folds > 1:
            parts = builder.op("Reshape", value, ints(0, 0, folds, -1))
            value = builder.op("ReduceSum", parts, ints(2), keepdims=0)
        gain = np.full(width // folds, (2 * width / folds) ** -0.5, np.float32)
        return builder.op("LayerNormalization", value, gain, epsilon=1e-12)

    assert block.stream is not None
    return builder.op("Concat", sketch(operand(block.attention, 1)), sketch(block.stream), axis=-1)


def members(
    builder: Builder, features: ir.Value, weights: ir.Value, leading: int, count: int, keep: int
) -> ir.Value:
    """Return ``[batch, keep, count]``, with a 1 in each token's column at the token it joins.

    ``weights`` is ``[batch, 1, count]``. The leading tokens stay where they are, and alone.
    """
    op, position = builder.op, np.arange(count, dtype=np.float32)
    similarity = op("MatMul", features, op("Transpose", features, perm=[0, 2, 1]))
    # Equal tokens must still be ranked, and a leading token is nobody's weightier neighbour.
    ranks = op("Mul", weights, (position >= leading) * (1 + _TIE_BREAK * position) * _HUGE)
    leads = op("Sub", op("Reshape", ranks, ints(0, count, 1)), ranks)
    nearest = op("ReduceMax", op("Min", similarity, leads), ints(1))
    costs = op("Mul", op("Sub", _FARTHEST, nearest), ranks)
    priority = np.maximum(leading - position, 0) * _HUGE**2 + _ABOVE_ANY_SIMILARITY
    costs, kept = builder.node("TopK", [op("Add", costs, priority), ints(keep)], 2).outputs

    costs, kept = (op("Reshape", value, ints(0, keep, 1)) for value in (costs, kept))
    affinity = op("GatherND", similarity, kept, batch_dims=1)
    closed = (position[:keep, np.newaxis] < leading) * np.float32(_ABOVE_ANY_SIMILARITY)
    # A kept token must join itself even if its twin is kept too, or a group would be empty.
    affinity = op("ScatterElements", op("Sub", affinity, closed), kept, costs, axis=2)
    # Hardmax, for which CUDA has no kernel.
    is_nearest = op("Equal", op("ArgMax", affinity, axis=1), ints(*range(keep))[:, np.newaxis])
    return op("Cast", is_nearest, to=ir.DataType.FLOAT)
