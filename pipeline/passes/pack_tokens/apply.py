"""From the first attention on, the real tokens of a batch lie in one ``[tokens, width]`` matrix.

RemovePadding makes it, PackedAttention keeps the texts apart in it, and RestorePadding gives other
readers a padded batch back, with zeros for the padding. The fusions have moved the real tokens to
the front already, so the lengths say which they are.
"""

from functools import cache

import onnx_ir as ir

from pipeline.graph.constants import is_known
from pipeline.graph.edit import (
    RUNTIME_DOMAIN,
    Builder,
    attribute,
    constant,
    is_op,
    is_runtime_op,
    operand,
    produced_by,
    replace,
)
from pipeline.graph.files import tidy
from pipeline.graph.operators import ELEMENTWISE, NORMS

_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


def pack_tokens(model: ir.Model) -> int:
    """Pack the model's tokens, and return the number of attentions that now take them so."""
    attentions = [node for node in model.graph if _takes_lengths(node)]
    if not attentions:
        return 0
    lengths, nodes = operand(attentions[0], 3), _region(model.graph, attentions)

    @cache
    def packed(value: ir.Value) -> ir.Node:
        return Builder(nodes[0]).node("RemovePadding", [value, lengths], 4, RUNTIME_DOMAIN)

    _, offsets, ends, _ = packed(operand(attentions[0], 0)).outputs
    inside = set(nodes)
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value and value is not lengths and value.producer() not in inside:
                node.replace_input_with(
                    index, value if is_known(value) else packed(value).outputs[0]
                )
    for node in attentions:
        node.op_type = "PackedAttention"
        del node.attributes["mask_filter_value"]
        node.resize_inputs(5)
        node.replace_input_with(3, offsets)
        node.replace_input_with(4, ends)
    for value in (value for node in nodes for value in node.outputs):
        kept = [use for use in value.uses() if use.node in inside]
        if value.is_graph_output() or len(kept) < len(value.uses()):
            restore = Builder(nodes[0]).node("RestorePadding", [value, offsets], 1, RUNTIME_DOMAIN)
            replace(value, restore.outputs[0], except_for=[*kept, (restore, 0)])
        value.shape = None
    tidy(model)
    return len(attentions)


def _takes_lengths(node: ir.Node) -> bool:
    """Tell whether a node is an attention with lengths, as the fusions write it."""
    is_fused = is_runtime_op(node, "Attention") and len(node.inputs) == 4 and not node.outputs[1:]
    is_plain = set(node.attributes) == {"num_heads", "scale", "mask_filter_value"}
    return is_fused and is_plain and bool(produced_by(node.inputs[3], "ReduceSum"))


def _region(graph: ir.Graph, attentions: list[ir.Node]) -> list[ir.Node]:
    """Return the attentions, and the nodes after them that treat each token alone."""
    nodes: dict[ir.Node | None, None] = {}
    for node in graph:
        given = [x.producer() in nodes for x in node.inputs if x and not is_known(x)]
        # A skip has the shape of the input, so it can be packed too.
        is_skip = is_runtime_op(node, *_SKIP_NORMS) and not is_known(node.inputs[1])
        follows = any(given) if is_skip else bool(given) and all(given) and _is_row_wise(node)
        if follows or node in attentions:
            nodes[node] = None
    return [*filter(None, nodes)]


def _is_row_wise(node: ir.Node) -> bool:
    if is_op(node, "MatMul"):
        return is_known(node.inputs[1])
    if is_op(node, *NORMS):
        return attribute(node, "axis", -1) == -1 and len(node.outputs) == 1
    arrays = (constant(value) for value in node.inputs if is_known(value))
    is_by_channel = all(array is not None and array.ndim <= 1 for array in arrays)
    is_elementwise = is_op(node, *ELEMENTWISE) or is_runtime_op(node, "BiasGelu", "FastGelu")
    return is_by_channel and is_elementwise
