"""The masks of attention: which input they come from, and what they hide."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from pipeline.graph.edit import constant, is_op, nodes_behind, optional_operand

_MATMULS = ("MatMul", "Gemm", "Conv", "Attention")
# A causal mask or a bias for each position takes others.
_BUILDS_PADDING = (
    *("Cast", "Unsqueeze", "Reshape", "Expand", "Concat", "Shape"),
    *("Where", "Max", "Sub", "Mul"),
)


def attention_masks(graph: ir.Graph) -> list[ir.Value]:
    """Return the integer inputs whose content, not only shape, is added to attention scores."""
    inputs = (value for value in behind(mask_places(graph).values()) if value.is_graph_input())
    masks = (value for value in inputs if value.dtype and not value.dtype.is_floating_point())
    return sorted(masks, key=lambda value: str(value.name))


def mask_places(graph: ir.Graph) -> dict[ir.Node, ir.Value | None]:
    """Return the value through which a mask would enter each attention."""
    places = {"Softmax": 0, "Attention": 3}
    return {n: optional_operand(n, places[n.op_type]) for n in graph if is_op(n, *places)}


def behind(values: Collection[ir.Value | None], stops: Sequence[str] = _MATMULS) -> set[ir.Value]:
    """Return the values, and those whose content reaches them without passing one of ``stops``."""
    nodes = nodes_behind(values, lambda node: not is_op(node, "Shape", *stops))
    return {v for v in (*values, *(v for node in nodes for v in node.inputs)) if v is not None}


def is_built_as_padding(mask: ir.Value) -> bool:
    """Tell whether a mask is built in a way that cannot depend on a token's position."""
    nodes = nodes_behind([mask], lambda node: True, lambda node: not is_op(node, "Shape"))
    constants = (constant(value) for node in nodes for value in node.inputs)
    is_plain = all(array is None or array.ndim < 2 for array in constants)
    is_added = is_op(mask.producer(), "Max")  # as fuse_attention leaves a mask of floats
    return is_added and is_plain and all(is_op(node, *_BUILDS_PADDING) for node in nodes)
