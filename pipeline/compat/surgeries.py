"""Olive's graph surgeries and metadata, as pass hooks."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass

from pipeline.hooks.hook import Function


def replace_attention_mask_value(
    model: onnx.ModelProto, threshold: float = -3e30, replacement: float = -1e4
) -> onnx.ModelProto:
    """Replace every float constant below the threshold. Only a mask holds such numbers."""
    constants = (node for node in model.graph.node if node.op_type.startswith("Constant"))
    attributes = [attribute for node in constants for attribute in node.attribute]
    for attribute in attributes:
        if attribute.name == "value_float" and attribute.f < threshold:
            attribute.f = replacement
    for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            values = onnx.numpy_helper.to_array(tensor)
            if (values < threshold).any():
                raised = np.where(values < threshold, np.float32(replacement), values)
                tensor.CopyFrom(onnx.numpy_helper.from_array(raised, tensor.name))
    return model


def matmul_add_to_gemm(model: onnx.ModelProto) -> onnx.ModelProto:
    """Rewrite MatMul(x, w) + b as Gemm(x, w, b), where x and w are matrices and b is a row."""
    inferred = ir.from_proto(infer_shapes(model))
    for matmul in [node for node in inferred.graph if node.op_type == "MatMul"]:
        result, users = matmul.outputs[0], matmul.outputs[0].consumers()
        if result.is_graph_output() or [user.op_type for user in users] != ["Add"]:
            continue
        bias = next((value for value in users[0].inputs if value is not result), None)
        shapes = [value.shape if value is not None else None for value in (*matmul.inputs, bias)]
        if [shape and len(shape) for shape in shapes] != [2, 2, 1] or shapes[1][1] != shapes[2][0]:  # type: ignore[index]
            continue
        if result.dtype == ir.DataType.FLOAT:
            gemm = ir.node("Gemm", [*matmul.inputs, bias], name=matmul.name)
            old = [matmul, users[0]]
            ir.convenience.replace_nodes_and_values(
                inferred.graph, users[0], old, [gemm], users[0].outputs, gemm.outputs
            )
    return ir.to_proto(inferred)


def infer_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.shape_inference.infer_shapes(model)


def remove_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    del model.graph.value_info[:]
    return model


def deduplicate_nodes(model: onnx.ModelProto) -> onnx.ModelProto:
    return ir.to_proto(CommonSubexpressionEliminationPass()(ir.from_proto(model)).model)


def add_metadata(
    model: onnx.ModelProto, graph_name: str, custom_metadata: dict[str, Any] | None = None
) -> onnx.ModelProto:
    model.graph.name = graph_name
    entries = {entry.key: entry.value for entry in model.metadata_props} | (custom_metadata or {})
    onnx.helper.set_model_props(model, {key: str(value) for key, value in entries.items()})
    return model


PASSES: list[Function] = [
    replace_attention_mask_value,
    matmul_add_to_gemm,
    infer_shapes,
    remove_shapes,
    deduplicate_nodes,
    add_metadata,
]
