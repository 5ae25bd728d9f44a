"""Give attention each sample's length in place of a mask, so that its kernel can skip the rest.

A length says that the real tokens come first, and a mask may have its padding anywhere. Attention
and the layers around it do not depend on the order of the tokens, so the real ones are moved to
the front before those layers, and moved back after them.
"""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    RUNTIME_DOMAIN,
    Builder,
    attribute,
    ints,
    is_op,
    operand,
    optional_operand,
    produced_by,
    replace,
)
from pipeline.graph.masks import attention_masks, is_built_as_padding
from pipeline.graph.operators import has_options
from pipeline.graph.probe import evaluate
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each
from pipeline.passes.optimize.token_rows import TokenRows

_HIDDEN, _AS_GOOD_AS_HIDDEN = -1e30, -1e4


def mask_lengths(model: ir.Model, probes: Probes) -> Outcome:
    attentions = (node for node in model.graph if is_op(node, "Attention"))
    masked = [node for node in attentions if optional_operand(node, 3) and not has_options(node)]
    sites = attention_masks(model.graph)[:1] if masked else []
    return at_each(sites, lambda _: _rewrite(model, masked, probes))


def _rewrite(model: ir.Model, attentions: list[ir.Node], probes: Probes) -> None:
    rows = TokenRows(model.graph, probes)
    masks = {_for_all_queries(operand(node, 3)) for node in attentions}
    if not all(_hides_only_padding(model, mask, rows.mask, probes) for mask in masks):
        raise Decline("a mask does more than hide the padding")
    nodes = rows.region(lambda node: node in attentions or rows.is_row_wise(node))
    inside = set(nodes)
    if not all(node in inside and rows.is_tokens(node.inputs[1]) for node in attentions):
        raise Decline("the keys are not projections of the mask's tokens")

    op = (builder := Builder(nodes[0])).op
    real = op("Cast", op("Cast", rows.mask, to=ir.DataType.BOOL), to=ir.DataType.INT32)
    lengths, count = op("ReduceSum", real, ints(1), keepdims=0), op("Shape", real, start=1)
    order = builder.node("TopK", [real, count], 2).outputs[1]
    places = builder.node("TopK", [order, count], 2, largest=0).outputs[1]
    order, places = (op("Unsqueeze", indices, ints(2)) for indices in (order, places))
    rows.rearrange(
        nodes,
        lambda x: builder.node("GatherND", [x, order], 1, batch_dims=1),
        lambda x: builder.node("GatherND", [x, places], 1, batch_dims=1),
    )
    for node in attentions:
        fused = Builder(node).op(
            "MultiHeadAttention",
            *(*node.inputs[:3], None, lengths),
            domain=RUNTIME_DOMAIN,
            num_heads=attribute(node, "q_num_heads"),
            scale=attribute(node, "scale"),
            mask_filter_value=_HIDDEN,
        )
        replace(node.outputs[0], fused)


def _for_all_queries(mask: ir.Value) -> ir.Value:
    """Return a mask as it is before some queries' rows are taken, or it is repeated for each."""
    while node := produced_by(mask, "Gather", "Expand"):
        if is_op(node, "Gather") and attribute(node, "axis", 0) != -2:
            break
        mask = operand(node, 0)
    return mask


def _hides_only_padding(model: ir.Model, mask: ir.Value, given: ir.Value, probes: Probes) -> bool:
    if not is_built_as_padding(mask):
        return False
    probe, random = probes[-1], np.random.default_rng(0)
    inputs = {
        str(x.name): random.integers(0, 2, probe.shape(x)).astype(x.dtype.numpy())
        for x in model.graph.inputs
        if x.dtype
    }
    (added,), is_real = evaluate(model, [mask], inputs), inputs[str(given.name)] != 0
    is_right = np.where(is_real[:, np.newaxis, np.newaxis], added == 0, added <= _AS_GOOD_AS_HIDDEN)
    return added.ndim == 4 and bool(is_right.all())
