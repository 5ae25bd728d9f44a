"""Operators of later opsets in those of opset 18, in the forms that runtimes know how to fuse."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, attribute, ints, operand, optional_operand, replace
from pipeline_runtime.errors import PipelineError

_HEADS_FIRST = [0, 2, 1, 3]


def _number(builder: Builder, number: float, like: ir.Value) -> ir.Value:
    """Return a constant of the type of ``like``, or float32 if that has none.

    A value that a rewrite has made has no type, but float16 gives one to all that it changes.
    """
    return builder.constant(np.array(number, (like.dtype or ir.DataType.FLOAT).numpy()))


def _gelu(node: ir.Node) -> None:
    """Rewrite Gelu as ``x (1 + erf(x / √2)) / 2``, or as its tanh approximation if it uses that."""
    builder, x = Builder(node), operand(node, 0)
    op = builder.op
    if attribute(node, "approximate") == "tanh":
        cubed = op("Mul", op("Pow", x, _number(builder, 3, x)), _number(builder, 0.044715, x))
        gate = op("Tanh", op("Mul", op("Add", x, cubed), _number(builder, np.sqrt(2 / np.pi), x)))
    else:
        gate = op("Erf", op("Div", x, _number(builder, np.sqrt(2), x)))
    doubled = op("Mul", x, op("Add", gate, _number(builder, 1, x)))
    replace(node.outputs[0], op("Mul", doubled, _number(builder, 0.5, x)))


def _rms_norm(node: ir.Node) -> None:
    """Rewrite RMSNormalization as ``x / √(mean(x²) + ε) · gain``, with the squares in float32."""
    op, source, axis = Builder(node).op, operand(node, 0), attribute(node, "axis", -1)
    if axis >= 0 and source.shape is None:
        raise PipelineError("the rank of an RMSNormalization's input is not known")
    axes = ints(*range(axis if axis < 0 else axis - len(source.shape or ()), 0))
    is_wide = operand(node, 1).dtype in (ir.DataType.FLOAT, None)
    x = source if is_wide else op("Cast", source, to=ir.DataType.FLOAT)
    mean = op("ReduceMean", op("Pow", x, np.float32(2)), axes)
    x = op("Div", x, op("Sqrt", op("Add", mean, np.float32(attribute(node, "epsilon", 1e-5)))))
    replace(node.outputs[0], op("Mul", x if is_wide else op("CastLike", x, source), node.inputs[1]))


def _rotary_embedding(node: ir.Node) -> None:
    """Rewrite RotaryEmbedding as ``(a cos − b sin, a sin + b cos)`` of each head's two halves."""
    if attribute(node, "interleaved") or attribute(node, "rotary_embedding_dim"):
        raise PipelineError("there is no RotaryEmbedding of pairs, or of a part of a head")
    builder, x, positions = Builder(node), operand(node, 0), optional_operand(node, 3)
    op, is_joined = builder.op, _is_joined(node, "num_heads")
    x = op("Reshape", x, ints(0, 0, attribute(node, "num_heads"), -1)) if is_joined else x
    tables = (op("Gather", t, positions) if positions else t for t in node.inputs[1:3])
    cos, sin = (op("Unsqueeze", table, ints(2 if is_joined else 1)) for table in tables)
    half = op("Shape", cos, start=-1)
    a, b = builder.node("Split", [x, op("Concat", half, half, axis=0)], 2, axis=-1).outputs
    first = op("Sub", op("Mul", a, cos), op("Mul", b, sin))
    turned = op("Concat", first, op("Add", op("Mul", a, sin), op("Mul", b, cos)), axis=-1)
    replace(node.outputs[0], op("Reshape", turned, ints(0, 0, -1)) if is_joined else turned)


def _is_joined(node: ir.Node, heads: str) -> bool:
    """Tell whether the input is ``[batch, tokens, width]``, without an axis for the heads."""
    shape = operand(node, 0).shape
    return len(shape) == 3 if shape is not None else bool(attribute(node, heads))


def _attention(node: ir.Node) -> None:
    """Rewrite Attention as ``softmax(scale · QKᵀ + mask) V``."""
    builder, mask = Builder(node), optional_operand(node, 3)
    is_plain = len(node.inputs) <= 6 and len(node.outputs) <= 3 and not attribute(node, "is_causal")
    if not is_plain or (mask is not None and mask.dtype == ir.DataType.BOOL):
        raise PipelineError("there is no Attention that is causal or has a boolean mask")
    op, is_joined = builder.op, _is_joined(node, "q_num_heads")
    heads = [attribute(node, f"{kind}_num_heads") for kind in ("q", "kv", "kv")]
    query, *pair = (
        op("Transpose", op("Reshape", x, ints(0, 0, count, -1)), perm=_HEADS_FIRST)
        if is_joined
        else x
        for x, count in zip((operand(node, index) for index in range(3)), heads, strict=True)
    )
    if optional_operand(node, 4) is not None:
        pair = [op("Concat", *both, axis=2) for both in zip(node.inputs[4:], pair, strict=True)]
    for old, new in zip(node.outputs[1:], pair, strict=False):
        replace(old, new)

    def product(rows: ir.Value, columns: ir.Value) -> ir.Value:
        """Multiply by head. Heads that share their keys are stacked, so no key is copied."""
        if heads[0] and heads[0] == heads[1]:
            return op("MatMul", rows, columns)
        stacked = op(
            "Concat", op("Shape", columns, end=2), ints(-1), op("Shape", rows, start=3), axis=0
        )
        result = op("MatMul", op("Reshape", rows, stacked), columns)
        return op("Reshape", result, op("Concat", op("Shape", rows, end=3), ints(-1), axis=0))

    scores = product(query, op("Transpose", pair[0], perm=[0, 1, 3, 2]))
    if scale := attribute(node, "scale"):
        scores = op("Mul", scores, _number(builder, scale, node.outputs[0]))
    else:
        scores = op("Div", scores, op("Sqrt", op("CastLike", op("Shape", query, start=3), query)))
    if softcap := attribute(node, "softcap"):
        cap = _number(builder, softcap, node.outputs[0])
        scores = op("Mul", op("Tanh", op("Div", scores, cap)), cap)
    result = product(op("Softmax", op("Add", scores, mask) if mask else scores, axis=-1), pair[1])
    if is_joined:
        result = op("Reshape", op("Transpose", result, perm=_HEADS_FIRST), ints(0, 0, -1))
    replace(node.outputs[0], result)


SPELLINGS: dict[str, Callable[[ir.Node], None]] = {
    "Attention": _attention,
    "Gelu": _gelu,
    "RMSNormalization": _rms_norm,
    "RotaryEmbedding": _rotary_embedding,
}
