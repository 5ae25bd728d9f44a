"""Between ``[batch, heads, tokens, width]`` and the layout of GroupQueryAttention."""

from typing import Any

import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    attribute,
    ints,
    is_op,
    operand,
    optional_operand,
    produced_by,
    replace,
    sole_reader,
)
from pipeline.passes.optimize.rewrite import Decline, Probes

_HEADS_FIRST = [0, 2, 1, 3]
_HEAD_MULTIPLE = 8


def group_options(attention: ir.Node, probes: Probes) -> dict[str, Any]:
    """Return the attributes with which GroupQueryAttention stands for this Attention."""
    shapes = [probes[0].shape(operand(attention, index)) for index in range(4)]
    if any(len(shape) != 4 for shape in shapes):
        raise Decline("its inputs or its mask do not have four axes")
    (_, heads, _, width), (_, kv_heads, _, _), (_, _, _, value_width), _ = shapes
    if width % _HEAD_MULTIPLE or width != value_width:
        raise Decline(f"the heads are not all of one multiple of {_HEAD_MULTIPLE} channels")
    own = {k: attribute(attention, k) for k in ("scale", "softcap") if k in attention.attributes}
    return {"num_heads": heads, "kv_num_heads": kv_heads, **own}


def cached_attentions(graph: ir.Graph) -> list[ir.Node]:
    attentions = (node for node in graph if is_op(node, "Attention"))
    return [node for node in attentions if all(optional_operand(node, i) for i in (3, 4, 5))]


def replace_attention(old: ir.Node, fused: ir.Node, probes: Probes) -> None:
    heads = attribute(fused, "num_heads")
    _replace_heads(Builder(old), old.outputs[0], fused.outputs[0], heads, probes)
    for before, after in zip(old.outputs[1:3], fused.outputs[1:], strict=True):
        replace(before, after)


def tokens_first(builder: Builder, heads: ir.Value, probes: Probes) -> ir.Value:
    """Turn ``[batch, heads, tokens, width]`` into ``[batch, tokens, heads · width]``."""
    if rotation := produced_by(heads, "RotaryEmbedding"):
        options = {name: item.value for name, item in rotation.attributes.items()}
        options["num_heads"] = probes[0].shape(heads)[1]
        source = tokens_first(builder, operand(rotation, 0), probes)
        return builder.op("RotaryEmbedding", source, *rotation.inputs[1:], **options)
    turn = produced_by(heads, "Transpose")
    if not turn or [*attribute(turn, "perm", ())] != _HEADS_FIRST:
        split = builder.op("Transpose", heads, perm=_HEADS_FIRST)
    elif (reshape := produced_by(split := operand(turn, 0), "Reshape")) and _joins(
        split, operand(reshape, 0), probes
    ):
        return operand(reshape, 0)
    return builder.op("Reshape", split, ints(0, 0, -1))


def _replace_heads(
    builder: Builder, old: ir.Value, joined: ir.Value, heads: int, probes: Probes
) -> None:
    turn = sole_reader(old, "Transpose")
    is_turned = turn and [*attribute(turn, "perm", ())] == _HEADS_FIRST
    reshape = turn and is_turned and sole_reader(turn.outputs[0], "Reshape")
    if reshape and _joins(operand(reshape, 0), reshape.outputs[0], probes):
        replace(reshape.outputs[0], joined)
    split = builder.op("Reshape", joined, ints(0, 0, heads, -1))
    replace(old, builder.op("Transpose", split, perm=_HEADS_FIRST))


def _joins(split: ir.Value, joined: ir.Value, probes: Probes) -> bool:
    pairs = ((probe.shape(split), probe.shape(joined)) for probe in probes)
    return all((*a[:2], a[2] * a[3]) == b for a, b in pairs)
