"""A decoder is judged by its next tokens, at many positions, and not by its cache.

Most of its logits mean nothing. The squared error of the probabilities' roots is half the KL.
"""

import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    attribute,
    ints,
    is_op,
    operand,
    produced_by,
    replace,
    scalar,
)
from pipeline.graph.files import tidy
from pipeline.passes.quantize.blocks import is_decoder

_STRIDE = 4


def with_roots(model: ir.Model) -> ir.Model:
    """A copy of a decoder that gives only those. Any other model is returned as it is."""
    if not is_decoder(model.graph):
        return model
    model = model.clone()
    graph = model.graph
    for node in [node for node in graph if _takes_last_token(node)]:
        window = ints(-1), ints(0), ints(1), ints(-_STRIDE)
        replace(node.outputs[0], Builder(node).op("Slice", operand(node, 0), *window))
    for value in (value for node in graph for value in node.outputs):
        value.shape = None
    graph.append(chances := ir.node("Softmax", [graph.outputs[0]]))
    graph.append(roots := ir.node("Sqrt", chances.outputs, outputs=[ir.val("roots")]))
    # Attention cannot read a cache without writing one, so those stay in use.
    caches = [value for value in graph.outputs if produced_by(value, "Attention")]
    graph.extend(shapes := [ir.node("Shape", [value], {"end": 0}) for value in caches])
    graph.outputs.clear()
    graph.outputs.extend(node.outputs[0] for node in (roots, *shapes))
    tidy(model)
    return model


def _takes_last_token(node: ir.Node) -> bool:
    """As the export writes it, or ``read_rows``."""
    if is_op(node, "Gather"):
        return scalar(node.inputs[1]) == -1 and attribute(node, "axis") == -2
    return is_op(node, "Slice") and [scalar(x) for x in node.inputs[1::2]] == [-1, 1]
