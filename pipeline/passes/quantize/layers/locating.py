"""The linear layers that say where things are, which need more digits than those that say what.

A small box is lost if an edge moves by a thousandth of the image. That is far below the noise that
a class score bears, so no measure of a layer's own noise singles these layers out.
"""

from collections.abc import Sequence

import onnx_ir as ir

from pipeline.graph.edit import is_op, nodes_behind, produced_by, readers
from pipeline.graph.operators import NORMS
from pipeline.passes.quantize.layers.linear import LinearLayer
from pipeline_runtime.batching import BOXES

_WEIGHS = ("Attention", "Softmax")
# A larger share of the linear layers' weights is no head, but a body without a normalization.
_LARGEST_HEAD = 0.25


def box_heads(graph: ir.Graph, layers: Sequence[LinearLayer]) -> set[LinearLayer]:
    """Return the layers between a detector's last normalization and its boxes."""
    boxes = [value for value in graph.outputs if str(value.name).endswith(BOXES)]
    nodes = nodes_behind(boxes, lambda node: not _ends_a_head(node))
    found = {layer for layer in layers if layer.node in nodes}
    sizes = [sum(layer.matrix.size for layer in some) for some in (found, layers)]
    return found if sizes[0] <= _LARGEST_HEAD * sizes[1] else set()


def _ends_a_head(node: ir.Node) -> bool:
    # Older exporters spell a normalization out, as a division by a root.
    divides = is_op(node, "Div") and produced_by(node.inputs[1], "Sqrt")
    return bool(divides) or is_op(node, *NORMS, *_WEIGHS, "Conv", "Shape", "TopK")


def position_readers(layers: Sequence[LinearLayer]) -> set[LinearLayer]:
    """Return the projections of queries and keys that read ``x + position``, where values read x.

    Rounding that sum blurs where attention looks, and a box's edges are read from there.
    """
    nodes = {layer.node for layer in layers}

    def reads_positions(layer: LinearLayer) -> bool:
        add = produced_by(layer.input, "Add")
        if add is None or not nodes.issuperset(readers(layer.input)):
            return False
        beside = {node for x in add.inputs if x for node in readers(x)} & nodes
        if not (beside and _feeds_attention(layer, nodes)):
            return False
        # In a residual block, the layer that reads x makes the other term.
        return not beside <= nodes_behind([layer.input], lambda node: True)

    return set(filter(reads_positions, layers))


def _feeds_attention(layer: LinearLayer, linears: set[ir.Node]) -> bool:
    pending, seen = readers(layer.linear.output), set[ir.Node]()
    while pending:
        node = pending.pop()
        if is_op(node, *_WEIGHS) and not node.outputs[0].is_graph_output():
            return True
        if node not in seen and node not in linears and not is_op(node, *NORMS):
            seen.add(node)
            pending += [reader for value in node.outputs for reader in readers(value)]
    return False
