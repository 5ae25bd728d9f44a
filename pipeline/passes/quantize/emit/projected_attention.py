"""An attention and the integer layer before it as one QAttention, which gives the same numbers.

It writes each head's queries, keys and values where it reads them, so nothing is split or
transposed. It would also project a batch's padding, so a padded batch keeps the separate nodes.
"""

from functools import cache

import onnx_ir as ir

from pipeline.graph.edit import (
    RUNTIME_DOMAIN,
    Builder,
    attribute,
    constant,
    is_op,
    operand,
    optional_operand,
    produced_by,
    replace,
    sole_reader,
)
from pipeline.graph.masks import is_built_as_padding
from pipeline.graph.operators import has_options


def join_projections(model: ir.Model) -> None:
    graph = model.graph

    @cache
    def hides_any(mask: ir.Value) -> ir.Value:
        op = Builder(mask.producer()).op
        return op("Cast", op("ReduceL1", mask, keepdims=0), to=ir.DataType.BOOL)

    for node in [node for node in graph if is_op(node, "Attention") and not has_options(node)]:
        mask, separate = optional_operand(node, 3), _projection(node)
        if not separate or (mask and not is_built_as_padding(mask)):
            continue
        joined = _build(separate)
        result = joined[-1].outputs[0]
        if mask:
            choice = Builder(node).node("If", [hides_any(mask)], 1)
            replace(node.outputs[0], choice.outputs[0])
            for name, nodes in (("then_branch", separate), ("else_branch", joined)):
                choice.attributes.add(ir.AttrGraph(name, _branch(graph, nodes, name)))
        else:
            replace(node.outputs[0], result)
            graph.remove(separate, safe=True)
            joined[-1].name = separate[0].name


def _projection(attention: ir.Node) -> list[ir.Node]:
    """Return the nodes from a static integer layer to the attention, if nothing else reads them."""
    split = produced_by(attention.inputs[0], "Split")
    if not split or [*split.outputs] != [*attention.inputs[:3]]:
        return []
    widths = constant(optional_operand(split, 1))
    if attribute(split, "axis") != -1 or widths is None or widths.min() < widths.max():
        return []
    nodes = [split, attention]
    unpack = produced_by(split.inputs[0], "Gather")
    if unpack and attribute(unpack, "axis", 0) == 0:
        nodes.insert(0, unpack)
    layer = operand(nodes[0], 0).producer()
    if not layer or layer.op_type != "MatMulIntegerToFloat" or not optional_operand(layer, 6):
        return []
    nodes.insert(0, layer)
    values = (value for node in nodes[:-1] for value in node.outputs)
    is_own = all(sole_reader(value) and len(value.uses()) == 1 for value in values)
    return nodes if is_own and constant(layer.inputs[2]) is not None else []


def _build(separate: list[ir.Node]) -> list[ir.Node]:
    layer, *unpacks, _, attention = separate
    levels, weight, scale, scales, zero_point, zero_points, bias = layer.inputs
    builder, nodes = Builder(attention), []
    for unpack in unpacks:
        nodes.append(builder.node("Gather", [levels, unpack.inputs[1]], 1))
        levels = nodes[-1].outputs[0]
    inputs = [levels, weight, bias, scale, scales, None, zero_point, zero_points]
    heads, factor = attribute(attention, "q_num_heads"), attribute(attention, "scale")
    joined = builder.node("QAttention", inputs, 1, RUNTIME_DOMAIN, num_heads=heads, scale=factor)
    return [*nodes, joined]


def _branch(graph: ir.Graph, nodes: list[ir.Node], name: str) -> ir.Graph:
    graph.remove(nodes)
    result = nodes[-1].outputs[0]
    result.dtype = ir.DataType.FLOAT
    return ir.Graph([], [result], nodes=nodes, name=name)
