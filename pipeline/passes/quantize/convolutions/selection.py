"""Which convolutions become int8, and why the others do not."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import constant, is_op, readers
from pipeline.graph.linear import find_linears
from pipeline.graph.operators import NORMS
from pipeline.passes.quantize.convolutions.layer import Convolution
from pipeline.passes.quantize.formats import NOT_LISTED, Format

_TRANSFORMER_OPS = ("MatMul", "Gemm", "Attention", *NORMS)


def select_convolutions(
    graph: ir.Graph, calibrated: bool, form: Format
) -> tuple[list[Convolution], dict[str, list[str]]]:
    """The layers to quantize, and the names of the others under the reason for each."""
    nodes = [node for node in graph if is_op(node, "Conv", "ConvTranspose")]
    if not nodes:
        return [], {}
    product_weights = sum(linear.weight.size for linear in find_linears(graph))
    chained = _chained(nodes)
    chosen, left = [], defaultdict(list)
    for layer in map(Convolution, nodes):
        reason = _obstacle(layer.node, calibrated, form)
        if not reason and layer.node not in chained and layer.weight.size < product_weights:
            reason = "a lone convolution among matrix products gains too little"
        if reason:
            left[reason].append(layer.name)
        else:
            chosen.append(layer)
    return chosen, dict(left)


def _obstacle(node: ir.Node, calibrated: bool, form: Format) -> str | None:
    if not form.allows("Conv"):
        return NOT_LISTED
    if form.target == "cuda":
        return "CUDA has no int8 convolution kernel"
    if node.op_type == "ConvTranspose":
        return "a transposed convolution has no integer kernel"
    parameters = [constant(value) for value in node.inputs[1:] if value is not None]
    for array in parameters:
        if array is None:
            return "the convolution's weights are not constant"
        if array.dtype != np.float32 or not np.isfinite(array).all():
            return "the convolution's weights are not finite float32"
    return None if calibrated else "a convolution needs calibration data"


def _chained(nodes: list[ir.Node]) -> set[ir.Node]:
    """Those that feed, or are fed by, another with no part of a transformer in between."""
    chained = set()
    for start in nodes:
        pending, seen = readers(start.outputs[0]), set()
        while pending:
            node = pending.pop()
            if is_op(node, "Conv", "ConvTranspose"):
                chained |= {start, node}
            elif node not in seen and not is_op(node, *_TRANSFORMER_OPS):
                seen.add(node)
                pending += [reader for value in node.outputs for reader in readers(value)]
    return chained
