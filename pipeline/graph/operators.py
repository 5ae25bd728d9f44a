"""What several passes know about operators."""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, attribute, constant, is_op, optional_operand, replace

ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Neg", "Reciprocal", "Cast", "Identity"),
    *("Gelu", "Relu", "Erf", "Tanh", "Sigmoid", "HardSwish", "LeakyRelu"),
)
NORMS = ("LayerNormalization", "RMSNormalization")


def has_options(attention: ir.Node) -> bool:
    """Tell whether an Attention does more than ``softmax(scale · QKᵀ + mask) V`` for each head."""
    return (
        set(attention.attributes) != {"q_num_heads", "kv_num_heads", "scale"}
        or attribute(attention, "q_num_heads") != attribute(attention, "kv_num_heads")
        or len(attention.inputs) > 4
        or len(attention.outputs) > 1
    )


def head_columns(heads: int, width: int) -> np.ndarray:
    """Return a ``[heads, width]`` matrix with ones in each head's own columns."""
    return np.eye(heads, dtype=np.float32).repeat(width // heads, axis=1)


def as_pooling(mean: ir.Node, rank: int) -> ir.Node:
    """Replace a mean over all spatial axes by pooling, and return the node in its place."""
    axes = attribute(mean, "axes", constant(optional_operand(mean, 1)))
    if axes is None or sorted(axis % rank for axis in axes) != list(range(2, rank)):
        return mean
    builder = Builder(mean)
    pooling = builder.node("GlobalAveragePool", mean.inputs[:1], 1)
    result = pooling.outputs[0]
    replace(
        mean.outputs[0], result if attribute(mean, "keepdims", 1) else builder.op("Flatten", result)
    )
    assert mean.graph is not None
    mean.graph.remove(mean, safe=True)
    return pooling


def is_convolutional(graph: ir.Graph) -> bool:
    """Tell whether a graph has more convolutions of images than a transformer's stem would."""
    convolutions = (node for node in graph if is_op(node, "Conv"))
    return sum(len(attribute(node, "strides", (1, 1))) == 2 for node in convolutions) > 1
