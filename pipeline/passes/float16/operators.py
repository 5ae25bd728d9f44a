"""What the pass knows about operators."""

import onnx_ir as ir

from pipeline.graph.edit import is_op

NORMALIZATIONS = ("LayerNormalization", "RMSNormalization", "InstanceNormalization")

# Sums, powers, exponentials and rankings are left out on purpose: they leave the range, or need
# digits that float16 lacks, in steps that no tensor shows.
_IN_HALF = (
    *("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Attention", "Softmax", "LogSoftmax"),
    *NORMALIZATIONS,
    *("BatchNormalization", "MaxPool", "AveragePool", "GlobalMaxPool", "ReduceMax", "ReduceMin"),
    *("Add", "Sub", "Mul", "Div", "Sum", "Neg", "Abs", "Min", "Max", "Clip", "Where", "Cast"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Erf", "Tanh", "Sigmoid", "HardSigmoid"),
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice"),
    *("Gather", "GatherElements", "GatherND", "Expand", "Tile", "Pad", "Resize", "Identity"),
    "HardSwish",
)


def can_be_half(node: ir.Node) -> bool:
    if is_op(node, *NORMALIZATIONS, "BatchNormalization"):
        # Their further outputs are float32 whatever the input is.
        return len(node.outputs) == 1
    return is_op(node, *_IN_HALF) or (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits")


def is_matmul_like(node: ir.Node) -> bool:
    return any(word in node.op_type for word in ("MatMul", "Gemm", "Conv", "Einsum", "Attention"))


def data_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """Return the data inputs and their indices. Resize's scales are float32 at any precision."""
    inputs = node.inputs[:1] if is_op(node, "Resize") else node.inputs
    return [(index, value) for index, value in enumerate(inputs) if value is not None]
