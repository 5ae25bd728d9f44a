"""Write an Attention that extends a cache as GroupQueryAttention, which can do that in place.

``present = concat(past, new)`` copies the whole cache for every token. Given one buffer as both,
ONNX Runtime's own operator writes only the new rows. It takes ``[batch, tokens, width]``, so the
transposes around it go too. It is always causal, and the mask is added to that.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    RUNTIME_DOMAIN,
    Builder,
    operand,
    produced_by,
)
from pipeline.passes.optimize.heads import (
    cached_attentions,
    group_options,
    replace_attention,
    tokens_first,
)
from pipeline.passes.optimize.rewrite import Outcome, Probes, at_each
from pipeline_runtime.generation.rules import PAST, SHARES_CACHE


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
        options = group_options(node, probes)
        builder, mask = Builder(node), operand(node, 3)
        inputs = [tokens_first(builder, operand(node, index), probes) for index in range(3)]
        inputs += [*(_whole(operand(node, index)) for index in (4, 5)), *lengths(mask)]
        fused = builder.node(
            "GroupQueryAttention", [*inputs, None, None, None, mask], 3, RUNTIME_DOMAIN, **options
        )
        replace_attention(node, fused, probes)

    sites = cached_attentions(model.graph)
    outcome = at_each(sites, fuse)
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
