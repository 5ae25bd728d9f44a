"""What a graph shows of its outputs' meaning: their types, and the operators that make them."""

import onnx_ir as ir

from pipeline.graph.edit import attribute, is_op, operand, produced_by
from pipeline_runtime.signature import Role, TensorSpec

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
            shape=tuple(axis if isinstance(axis, int) else str(axis) for axis in value.shape or ())
            if isinstance(value.type, ir.TensorType)
            else (),
            role=_role(value),
        )
        for value in graph.outputs
    ]


def first_shape(graph: ir.Graph) -> tuple[object, ...]:
    """Return the first output's shape as a session gives it, or three open axes if unknown."""
    value = graph.outputs[0]
    if (node := _origin(value, "Identity")) and node.op_type == "ZipMap":
        return None, len(_class_labels(node))
    return (
        tuple(value.shape) if isinstance(value.type, ir.TensorType) and value.shape else (None,) * 3
    )


def classes_in(graph: ir.Graph) -> tuple[str, ...] | None:
    """Return the classes of a scikit-learn classifier, in the order of its map's keys."""
    value = graph.outputs[0]
    if value.dtype not in (None, ir.DataType.STRING):
        return None
    found = [labels for node in graph if (labels := _class_labels(node))]
    node = _origin(value, "Identity", "Reshape", "Cast")
    if node and node.op_type in ("ArrayFeatureExtractor", "Gather"):
        table = ir.convenience.get_const_tensor(operand(node, 0))
        if table is not None and table.dtype == ir.DataType.STRING:
            found.append([name.decode() for name in table.numpy().ravel().tolist()])
    return tuple(map(str, sorted(found[-1]))) if found else None


def _class_labels(node: ir.Node) -> list[str] | list[int]:
    return [*attribute(node, "classlabels_strings", ()), *attribute(node, "classlabels_int64s", ())]


def _origin(value: ir.Value, *through: str) -> ir.Node | None:
    while (node := value.producer()) and node.op_type in through:
        value = operand(node, 0)
    return node


def _role(value: ir.Value) -> Role:
    is_whole = value.dtype is not None and not value.dtype.is_floating_point()
    while (node := value.producer()) and node.op_type in _SAME_VALUES:
        value = operand(node, 0)
    if is_whole and node and is_op(node, "TopK"):
        return "ranking"
    if is_whole:
        # Such as a count, or an image's pixels.
        is_rounded = node and is_op(node, "Round", "Floor", "Ceil", "Clip", "Mul", "QuantizeLinear")
        return "values" if is_rounded else "label"
    if node and is_normalization(node):
        return "embedding"
    return _ROLES.get(node.op_type, "unknown") if node else "unknown"


def is_normalization(node: ir.Node) -> bool:
    """Tell whether a node scales to unit length, as ``torch.nn.functional.normalize`` does."""
    divisor = operand(node, 1) if is_op(node, "Div") else None
    while before := produced_by(divisor, "Expand", "Clip", "Max"):
        divisor = operand(before, 0)
    return produced_by(divisor, "ReduceL2") is not None
