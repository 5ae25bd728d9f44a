"""What the pass knows about operators."""

import onnx_ir as ir

from pipeline.graph.edit import is_op, is_runtime_op, optional_operand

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
    *("HardSwish", "RotaryEmbedding"),
)

_RUNTIMES_IN_HALF = (
    *("MatMulNBits", "BiasGelu", "FastGelu"),
    # These add up their squares in float32, so they are not among the normalizations.
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "EmbedLayerNormalization"),
)
_GROUP_MASK = 10


def can_be_half(node: ir.Node) -> bool:
    if is_op(node, *NORMALIZATIONS, "BatchNormalization"):
        # Their further outputs are float32 whatever the input is.
        return len(node.outputs) == 1
    if is_runtime_op(node, "GroupQueryAttention"):
        # With a mask it is the CPU's form.
        return optional_operand(node, _GROUP_MASK) is None
    is_own = is_runtime_op(node, *_RUNTIMES_IN_HALF) or is_fused_attention(node)
    return is_own or is_op(node, *_IN_HALF) or bool(branch_nodes(node))


def is_fused_attention(node: ir.Node) -> bool:
    """Tell whether a node is the runtime's own attention, in a form that the fusions write."""
    is_plain = "scale" in node.attributes and "qkv_hidden_sizes" not in node.attributes
    return (
        is_plain and not node.outputs[1:] and is_runtime_op(node, "Attention", "MultiHeadAttention")
    )


def branch_nodes(node: ir.Node) -> list[ir.Node]:
    """Return the nodes of an If that only chooses between two attentions, and else none."""
    bodies = [item.value for item in node.attributes.values()] if is_op(node, "If") else []
    inner = [x for body in bodies for x in body]
    is_choice = len(inner) == 2 and all(is_op(x, "Attention") and not x.outputs[1:] for x in inner)
    return inner if is_choice and not any(body.initializers for body in bodies) else []


def is_matmul_like(node: ir.Node) -> bool:
    return any(word in node.op_type for word in ("MatMul", "Gemm", "Conv", "Einsum", "Attention"))


def data_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """Return the data inputs and their indices. Resize's scales are float32 at any precision."""
    inputs = node.inputs[:1] if is_op(node, "Resize") else node.inputs
    return [(index, value) for index, value in enumerate(inputs) if value is not None]
