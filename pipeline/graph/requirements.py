"""What a model needs, from its graphs. Releases of ONNX Runtime go by their minor number."""

from collections.abc import Sequence

import onnx_ir as ir

from pipeline.core.requirements import Requirements
from pipeline.graph.edit import attribute, is_op, optional_operand

_OLDEST, _NEWEST = 18, 32
# The last version that each release reads.
_OPSETS = {18: 21, 21: 22, 23: 23, 24: 25}
_IR_VERSIONS = {18: 10, 23: 11, 24: 13}
_STANDARD = ("", "ai.onnx.ml")
# From an opset on, the first release with a kernel, where that is not the first to read the opset.
_LATE_KERNELS = {
    "QuantizeLinear": (23, 24),
    "DequantizeLinear": (23, 24),
    "QLinearMatMul": (21, 20),
    "TreeEnsemble": (1, 21),
    "LpNormalization": (22, _NEWEST),
    "DeformConv": (1, _NEWEST),
    "TensorScatter": (1, _NEWEST),
}
_RUNTIMES_OWN = {
    **dict.fromkeys(("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"), 18),
    **dict.fromkeys(("QuickGelu", "Gelu", "FastGelu", "BiasGelu", "FusedMatMul", "FusedConv"), 18),
    **dict.fromkeys(("Attention", "QAttention", "MultiHeadAttention", "QGemm"), 18),
    **dict.fromkeys(("EmbedLayerNormalization", "SkipLayerNormalization"), 18),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "QLinearAdd", "QLinearMul"), 18),
    "GroupQueryAttention": 23,
}


def requirements(models: Sequence[ir.Model]) -> Requirements:
    opset = max(model.opset_imports.get("", 1) for model in models)
    ir_version = max(model.ir_version for model in models)
    releases = [_first_with(opset, _OPSETS), _first_with(ir_version, _IR_VERSIONS)]
    others = set()
    for model in models:
        for body in (model.graph, *(function.graph for function in model.functions.values())):
            for node in (n for n in body.all_nodes() if n.op_identifier() not in model.functions):
                releases.append(_release(node, model.opset_imports.get("", 1)))
                others |= set() if node.domain in _STANDARD else {f"{node.domain}.{node.op_type}"}
    return Requirements(
        opset=opset,
        ir_version=ir_version,
        nonstandard_operators=sorted(others),
        oldest_onnxruntime=f"1.{max(releases)}",
    )


def _first_with(version: int, lasts: dict[int, int]) -> int:
    return next((release for release, last in lasts.items() if version <= last), _NEWEST)


def _release(node: ir.Node, opset: int) -> int:
    """Return the first release of ONNX Runtime that runs the node.

    An operator that is not known here is given the release that this one is tested with.
    """
    if is_op(node, "Attention") and (past := optional_operand(node, 4)) and past.producer():
        return 24  # 1.23 takes a cache that a node has cut to nothing for an absent one
    if node.domain in _STANDARD:
        since, release = _LATE_KERNELS.get(node.op_type, (1, _OLDEST))
        return release if opset >= since else 19 if attribute(node, "block_size") else _OLDEST
    if node.op_type == "MatMulNBits":
        return 22 if attribute(node, "bits") != 4 else 19 if optional_operand(node, 5) else _OLDEST
    if node.op_type.endswith("LayerNormalization") and _has_float16(node):
        return _NEWEST  # older CUDA kernels add up the squares in float16, and overflow in silence
    return _RUNTIMES_OWN.get(node.op_type, _NEWEST)


def _has_float16(node: ir.Node) -> bool:
    return any(value and value.dtype == ir.DataType.FLOAT16 for value in node.inputs)
