"""Bringing weights to where the layers are looked for: out of functions, and next to their readers.

Constant folding leaves large weights behind their Cast or Reshape, and may not have run at all.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from pipeline.graph.edit import Builder, constant, is_op, readers, replace
from pipeline.graph.files import tidy
from pipeline.passes.quantize.layers.weight import MOVES, find_weights


def expose_weights(model: ir.Model) -> None:
    if model.functions:
        InlinePass()(model)
    tidy(model)
    while nodes := _foldable(model.graph):
        for node in nodes:
            builder = Builder(node)
            for value, array in zip(node.outputs, _evaluated(node, model), strict=True):
                replace(value, builder.constant(array, str(value.name)))
        tidy(model)


def _foldable(graph: ir.Graph) -> list[ir.Node]:
    nodes = (
        node
        for weight in find_weights(graph)
        for node in readers(weight.value)
        if weight.is_float and node.inputs[0] is weight.value
        # A model from quantization-aware training keeps its weights in float before their pair.
        if (weight.is_matrix and is_op(node, "QuantizeLinear"))
        or (weight.is_of_layers and _only_moves(node))
        if all(value is None or constant(value) is not None for value in node.inputs)
    )
    return list(dict.fromkeys(nodes))


def _only_moves(node: ir.Node) -> bool:
    if is_op(node, "Transpose"):
        # A linear layer sees through it, and its weight may be tied to an embedding.
        return not all(is_op(reader, "MatMul", "Gemm") for reader in readers(node.outputs[0]))
    return is_op(node, *MOVES, "Slice", "Split", "Concat")


def _evaluated(node: ir.Node, model: ir.Model) -> list[np.ndarray]:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=dict(model.opset_imports))
    inputs = {str(value.name): constant(value) for value in node.inputs if value is not None}
    return [np.asarray(result) for result in evaluator.run(None, inputs)]
