"""Write an Attention that extends a cache as GroupQueryAttention, which can do that in place.

``present = concat(past, new)`` copies the whole cache for every token. Given one buffer as both,
ONNX Runtime's own operator writes only the new rows. It takes ``[batch, tokens, width]``, so the
transposes around it go too. It is always causal, and the mask is added to that.
"""

from functools import cache

import numpy as np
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
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each
from pipeline_runtime.generation.rules import PAST, SHARES_CACHE

_DOMAIN = "com.microsoft"
_HEADS_FIRST = [0, 2, 1, 3]
_HEAD_MULTIPLE = 8


def share_cache(model: ir.Model, probes: Probes) -> Outcome:
    @cache
    def lengths(mask: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Build the operator's inputs for each sample's length and for the total one.

        The mask hides padding, so to the operator every sample fills the cache to the end.
        """
        op = Builder(next(node for node in sites if node.inputs[3] is mask)).op
        total = op("Cast", op("Shape", mask, start=3), to=ir.DataType.INT32)
        batch = op("Shape", _whole(operand(sites[0], 4)), end=1)
        return op("Expand", op("Sub", total, np.int32(1)), batch), op("Squeeze", total)

    def fuse(node: ir.Node) -> None:
        shapes = [probes[0].shape(operand(node, index)) for index in range(4)]
        if any(len(shape) != 4 for shape in shapes):
            raise Decline("its inputs or its mask do not have four axes")
        (_, heads, _, width), (_, kv_heads, _, _), (_, _, _, value_width), _ = shapes
        if width % _HEAD_MULTIPLE or width != value_width:
            raise Decline(f"the heads are not all of one multiple of {_HEAD_MULTIPLE} channels")
        builder, mask = Builder(node), operand(node, 3)
        inputs = [_tokens_first(builder, operand(node, index), probes) for index in range(3)]
        inputs += [_whole(operand(node, index)) for index in (4, 5)]
        options = {k: attribute(node, k) for k in ("scale", "softcap") if k in node.attributes}
        fused = builder.node(
            "GroupQueryAttention",
            [*inputs, *lengths(mask), None, None, None, mask],
            3,
            _DOMAIN,
            num_heads=heads,
            kv_num_heads=kv_heads,
            **options,
        )
        _replace_heads(builder, node.outputs[0], fused.outputs[0], heads, probes)
        for old, new in zip(node.outputs[1:3], fused.outputs[1:], strict=True):
            replace(old, new)

    attentions = (node for node in model.graph if is_op(node, "Attention"))
    sites = [node for node in attentions if all(optional_operand(node, i) for i in (3, 4, 5))]
    outcome = at_each(sites, fuse)
    if outcome.applied:
        model.opset_imports[_DOMAIN] = 1
    if outcome.applied and not outcome.declined and _has_only(model.graph, 2 * outcome.applied):
        model.metadata_props[SHARES_CACHE] = "true"
    return outcome


def _has_only(graph: ir.Graph, count: int) -> bool:
    """Tell whether no other node extends a cache."""
    caches = (value for value in graph.inputs if str(value.name).startswith(PAST))
    return count == sum(any(x.graph is graph for x in value.consumers()) for value in caches)


def _whole(past: ir.Value) -> ir.Value:
    """Return a cache as it is before any Slice. The operator reads only what the mask says."""
    cut = produced_by(past, "Slice")
    return operand(cut, 0) if cut else past


def _tokens_first(builder: Builder, heads: ir.Value, probes: Probes) -> ir.Value:
    """Turn ``[batch, heads, tokens, width]`` into ``[batch, tokens, heads · width]``."""
    if rotation := produced_by(heads, "RotaryEmbedding"):
        options = {name: item.value for name, item in rotation.attributes.items()}
        options["num_heads"] = probes[0].shape(heads)[1]
        source = _tokens_first(builder, operand(rotation, 0), probes)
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
