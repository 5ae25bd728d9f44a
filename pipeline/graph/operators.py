"""What several passes know about operators."""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import attribute

ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Neg", "Reciprocal", "Cast", "Identity"),
    *("Gelu", "Relu", "Erf", "Tanh", "Sigmoid", "HardSwish", "LeakyRelu"),
)
NORMS = ("LayerNormalization", "RMSNormalization")


def has_options(attention: ir.Node) -> bool:
    """Whether an Attention does more than ``softmax(scale · QKᵀ + mask) V`` for each head."""
    return (
        set(attention.attributes) != {"q_num_heads", "kv_num_heads", "scale"}
        or attribute(attention, "q_num_heads") != attribute(attention, "kv_num_heads")
        or len(attention.inputs) > 4
        or len(attention.outputs) > 1
    )


def head_columns(heads: int, width: int) -> np.ndarray:
    """``[heads, width]``, with ones in each head's own columns."""
    return np.eye(heads, dtype=np.float32).repeat(width // heads, axis=1)
