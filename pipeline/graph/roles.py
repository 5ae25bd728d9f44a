"""What a graph shows of its outputs' meaning: their types, and the operators that make them."""

import onnx_ir as ir

from pipeline.core.signature import Role, TensorSpec
from pipeline.graph.edit import is_op, operand, produced_by

_SAME_VALUES = (
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Gather", "Slice", "Split", "Dropout", "ZipMap"),
)
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("Softmax", "Sigmoid"), "probabilities"),
    **dict.fromkeys(("ArgMax", "ArgMin", "Greater", "Less"), "label"),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "LpNormalization"), "embedding"),
    "LogSoftmax": "class_scores",
}


def output_specs(graph: ir.Graph) -> list[TensorSpec]:
    return [
        TensorSpec(
            name=str(value.name),
            dtype=str(value.dtype),
            shape=tuple(axis if isinstance(axis, int) else str(axis) for axis in value.shape or ()),
            role=_role(value),
        )
        for value in graph.outputs
    ]


def _role(value: ir.Value) -> Role:
    is_whole = isinstance(value.type, ir.TensorType) and not value.type.dtype.is_floating_point()
    while (node := value.producer()) and node.op_type in _SAME_VALUES:
        value = operand(node, 0)
    if is_whole and node and is_op(node, "TopK"):
        return "ranking"
    if is_whole:
        # Such as a count, or an image's pixels.
        is_rounded = node and is_op(node, "Round", "Floor", "Ceil", "Clip", "Mul", "QuantizeLinear")
        return "values" if is_rounded else "label"
    if node and is_op(node, "Div") and _is_a_length(operand(node, 1)):
        return "embedding"
    return _ROLES.get(node.op_type, "unknown") if node else "unknown"


def _is_a_length(divisor: ir.Value) -> bool:
    """As ``torch.nn.functional.normalize`` is exported."""
    while node := produced_by(divisor, "Expand", "Clip", "Max"):
        divisor = operand(node, 0)
    return produced_by(divisor, "ReduceL2") is not None
