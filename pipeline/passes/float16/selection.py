"""Which nodes become float16, and why the others do not."""

from collections.abc import Sequence

import onnx_ir as ir

from pipeline.graph.constants import is_known
from pipeline.graph.edit import constant, is_op, nodes_behind, operand, produced_by
from pipeline.graph.names import layers_named
from pipeline.passes.float16.operators import (
    NORMALIZATIONS,
    branch_nodes,
    can_be_half,
    data_inputs,
    is_matmul_like,
)
from pipeline.passes.float16.ranges import LARGEST, SMALLEST, Ranges
from pipeline_runtime.errors import PipelineError, suggestion

_WHOLE_NUMBERS = (ir.DataType.INT32, ir.DataType.INT64)


def select_nodes(
    model: ir.Model, floats: set[ir.Value], ranges: Ranges, keep_float: Sequence[str]
) -> tuple[list[ir.Node], dict[ir.Node, str]]:
    """Return the nodes to convert, and why each other node that gives float32 is not converted."""
    graph = model.graph
    # A weight is restored in float32, in which the runtime can do that once, as it loads.
    nodes = [n for n in graph if floats.intersection(n.outputs) and not is_known(n.outputs[0])]
    # Where several reasons hold, the later one is reported.
    kept = dict.fromkeys(_divisions(nodes, floats), "it is part of a division that may be by zero")
    kept |= dict.fromkeys(_counting(graph, floats), "it computes a size or an index")
    kept |= {node: reason for node in nodes if (reason := _risk(node, floats, ranges))}
    for pattern in keep_float:
        kept |= dict.fromkeys(_named(pattern, model), "the recipe keeps it in float")
    return [n for n in nodes if n not in kept], {n: kept[n] for n in nodes if n in kept}


def _risk(node: ir.Node, floats: set[ir.Value], ranges: Ranges) -> str | None:
    inputs = [x for own in (node, *branch_nodes(node)) for _, x in data_inputs(own) if x in floats]
    if is_op(node, "DequantizeLinear") or any(produced_by(v, "DequantizeLinear") for v in inputs):
        # A Cast between the two would keep the runtime from fusing them.
        return "it belongs to a QDQ layer"
    if not can_be_half(node):
        return "its operator is not trusted in float16"
    peaks = [ranges.peaks[str(v.name)] for v in (*inputs, *node.outputs) if v in floats]
    if max(peaks) > LARGEST:
        return "its values come near float16's largest"
    if is_op(node, *NORMALIZATIONS) and peaks[0] ** 2 > LARGEST:
        return "the squares that it adds up come near float16's largest"
    if ranges.scores.get(str(node.name), 0) > LARGEST:
        return "its attention scores may come near float16's largest"
    # A Gemm's or a Conv's third input is a bias, which may vanish unnoticed.
    factors = [*peaks[:2], peaks[-1]] if is_matmul_like(node) else peaks
    if any(0 < peak < SMALLEST for peak in factors) and not _is_normalization(node):
        return "its values are too small for float16"
    return None


def _is_normalization(node: ir.Node) -> bool:
    return is_op(node, *NORMALIZATIONS) or node.op_type.endswith("LayerNormalization")


def _divisions(nodes: list[ir.Node], floats: set[ir.Value]) -> set[ir.Node]:
    """Return each division by a variable, and the nodes back to its divisor's reduction.

    A tensor's peak says nothing of its smallest entry, which float16 may round to zero.
    """

    def has_one_source(node: ir.Node) -> bool:
        sources = {v for v in node.inputs if v in floats and constant(v) is None}
        return len(sources) == 1 and not is_matmul_like(node)

    divisions = [n for n in nodes if is_op(n, "Div") and constant(n.inputs[1]) is None]
    divisors = [node.inputs[1] for node in divisions]
    divisors += [n.inputs[0] for n in nodes if is_op(n, "Reciprocal", "Log", "Sqrt")]
    return {
        *divisions,
        *nodes_behind(divisors, has_one_source, lambda node: not node.op_type.startswith("Reduce")),
    }


def _counting(graph: ir.Graph, floats: set[ir.Value]) -> set[ir.Node]:
    """Return the arithmetic that ends in whole numbers, which float16 holds only up to 2,048."""
    ends: list[ir.Value | None] = []
    for node in graph:
        is_whole = is_op(node, "Cast") and node.attributes["to"].value in _WHOLE_NUMBERS
        if is_whole or is_op(node, "Floor", "Ceil", "Round"):
            ends.append(operand(node, 0))
        elif is_op(node, "Resize", "Range"):
            ends += node.inputs[is_op(node, "Resize") :]
    return nodes_behind(
        ends, lambda n: not is_matmul_like(n) and bool(floats.intersection(n.outputs))
    )


def _named(pattern: str, model: ir.Model) -> list[ir.Node]:
    nodes = list(model.graph)
    names = set(layers_named(model, (str(node.name) for node in nodes), pattern))
    if found := [node for node in nodes if node.op_type == pattern or str(node.name) in names]:
        return found
    known = {name for node in nodes for name in (str(node.name), node.op_type)}
    raise PipelineError(
        f"passes.float16.keep_float: no node or operator is named {pattern!r}. "
        f"{suggestion(pattern, known)}"
    )
