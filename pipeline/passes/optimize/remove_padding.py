"""Skip the padded tokens of a batch.

Operators that treat each token alone run on one ``[tokens, width]`` matrix of the real tokens. The
others, such as attention, get ``[batch, length, width]`` back, where a padded position repeats the
kept token before it; the mask hides it there as it hid the padding.

Two kinds of masked token are kept, because outputs depend on them: the first of each sample, which
classifiers read even under left padding, and all those of a fully masked sample.
"""

from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    attribute,
    constant,
    ints,
    is_op,
    nodes_behind,
    operand,
    optional_operand,
    readers,
    replace,
)
from pipeline.graph.operators import ELEMENTWISE, NORMS
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each

_MATMULS = ("MatMul", "Gemm", "Conv", "Attention")


def remove_padding(model: ir.Model, probes: Probes) -> Outcome:
    masks = attention_masks(model.graph)
    return at_each(masks[:1], lambda mask: _pack(model.graph, masks, probes))


def attention_masks(graph: ir.Graph) -> list[ir.Value]:
    """Return the integer inputs whose content, not only shape, is added to attention scores."""
    inputs = (value for value in _behind(_scores(graph).values()) if value.is_graph_input())
    masks = (value for value in inputs if value.dtype and not value.dtype.is_floating_point())
    return sorted(masks, key=lambda value: str(value.name))


def _scores(graph: ir.Graph) -> dict[ir.Node, ir.Value | None]:
    """Return the value through which a mask would enter each attention."""
    places = {"Softmax": 0, "Attention": 3}
    return {n: optional_operand(n, places[n.op_type]) for n in graph if is_op(n, *places)}


def _behind(values: Collection[ir.Value | None], stops: Sequence[str] = _MATMULS) -> set[ir.Value]:
    """Return the values, and those whose content reaches them without passing one of ``stops``."""
    nodes = nodes_behind(values, lambda node: not is_op(node, "Shape", *stops))
    return {v for v in (*values, *(v for node in nodes for v in node.inputs)) if v is not None}


def _other_sequences(graph: ir.Graph, mask: ir.Value) -> set[ir.Value]:
    """Return what depends on an input that no masked key does, such as a decoder's tokens.

    These have padding of their own, even where they are as long as the mask.
    """
    keys = [mask]
    for node, scores in _scores(graph).items():
        if mask in (terms := _behind([scores])):
            matmuls = (node, *(term.producer() for term in terms))
            keys += [operand(n, 1) for n in matmuls if n and is_op(n, "MatMul", "Attention")]
    others = set(graph.inputs) - _behind(keys, stops=())
    for node in graph:
        if not is_op(node, "Shape") and others.intersection(node.inputs):
            others.update(node.outputs)
    return others


def _pack(graph: ir.Graph, masks: list[ir.Value], probes: Probes) -> None:
    mask = masks[0]
    if len(masks) > 1 or len(probes[0].shape(mask)) != 2:
        raise Decline("attention is not masked by one input of shape [batch, length]")

    other_sequences = _other_sequences(graph, mask)

    def is_tokens(value: ir.Value | None) -> bool:
        if value is None or value.name not in probes[0].shapes or value in other_sequences:
            return False
        return all(len(p.shape(value)) == 3 and p.shape(value)[:2] == p.shape(mask) for p in probes)

    def is_row_wise(node: ir.Node) -> bool:
        others = [constant(v) for v in node.inputs if v is not None and not is_tokens(v)]
        ranks = [array.ndim for array in others if array is not None]
        if not all(map(is_tokens, node.outputs)) or len(ranks) < len(others):
            return False
        if is_op(node, "Mul") and mask in _behind(node.inputs):
            return False  # it zeroes the padding, which unpacking would fill in again
        if is_op(node, "Split") and all(_is_for_attention(value) for value in node.outputs):
            return False  # one node unpacks its input, and it would take one for each part
        if is_op(node, "MatMul"):
            return is_tokens(node.inputs[0]) and ranks == [2]
        on_channels = attribute(node, "axis", 0 if is_op(node, "Split") else -1) == -1
        per_token = is_op(node, *ELEMENTWISE, *NORMS, "Split")
        return per_token and on_channels and max(ranks, default=0) <= 1

    nodes: list[ir.Node] = []
    for node in graph:
        # Packing pays from a MatMul or a normalization on, not for a lone multiplication.
        follows = any(value is not None and value.producer() in nodes for value in node.inputs)
        if (follows or is_op(node, "MatMul", "LayerNormalization")) and is_row_wise(node):
            nodes.append(node)
    if not any(is_op(node, "MatMul") for node in nodes):
        raise Decline("no linear layer has a row for each token of the mask")
    kept_rows, positions = _indices(Builder(nodes[0]), mask)
    packed = {value for node in nodes for value in node.outputs}

    @cache
    def pack(value: ir.Value) -> ir.Value:
        builder = Builder(nodes[0])
        return builder.op("Gather", builder.op("Flatten", value, axis=2), kept_rows)

    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value is not None and value not in packed and is_tokens(value):
                node.replace_input_with(index, pack(value))
    for node in nodes:
        for value in node.outputs:
            _unpack_for_others(value, positions, set(nodes))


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


def _unpack_for_others(value: ir.Value, positions: ir.Value, row_wise: set[ir.Node]) -> None:
    inside = [use for use in value.uses() if use.node in row_wise]
    if value.is_graph_output() or len(inside) < len(value.uses()):
        gather = Builder(value.producer()).node("Gather", [None, positions], 1)
        replace(value, gather.outputs[0], except_for=inside)
        gather.replace_input_with(0, value)
    value.shape = None
