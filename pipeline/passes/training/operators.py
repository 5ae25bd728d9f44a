"""ONNX operators in torch, so that gradients can cross them.

Each function takes a node's inputs by position and its attributes by name. It raises
``NotImplementedError`` for a form that it lacks. Rounded tensors are kept as floats.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any, TypeAlias

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

Ints: TypeAlias = Tensor | Sequence[int]


def _ints(values: Ints | None) -> list[int]:
    return values.reshape(-1).tolist() if isinstance(values, Tensor) else [*(values or ())]


def _require(is_covered: object) -> None:
    if not is_covered:
        raise NotImplementedError


def rounded(x: Tensor) -> Tensor:
    """Round, but let the gradient pass straight through."""
    return x.detach().round() + (x - x.detach())


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    """Shape a vector so that it broadcasts along one axis of ``x``."""
    return values.reshape(-1, *[1] * (x.ndim - axis % x.ndim - 1)) if values.ndim == 1 else values


def _quantize(
    x: Tensor, scale: Tensor, zero: Tensor, *, levels: tuple[int, int], axis: int = 1, **_: int
) -> Tensor:
    _require(scale.ndim < 2 or scale.shape[-1] == 1)
    return (rounded(x / _along(scale, axis, x)) + _along(zero.float(), axis, x)).clamp(*levels)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    centred = x.float() if zero is None else x.float() - _along(zero.float(), axis, x)
    return centred * _along(scale, axis, x)


def _integer_matmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    scales: Tensor,
    zero: Tensor,
    zeros: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = _dequantize(x, scale, zero, axis=0) @ _dequantize(weight, scales, zeros)
    return y if bias is None else y + bias


def _block_matmul(
    x: Tensor, weight: Tensor, scales: Tensor, *others: Tensor | None, bits: int, **sizes: int
) -> Tensor:
    zeros, order, bias = (*others, None, None, None)[:3]
    _require(zeros is None and order is None and bits in (4, 8))
    levels = weight if bits == 8 else torch.stack([weight & 15, weight >> 4], dim=-1)
    blocks = levels.reshape(sizes["N"], -1, sizes["block_size"]).float() - 2 ** (bits - 1)
    matrix = (blocks * scales.reshape(sizes["N"], -1, 1)).flatten(1)[:, : sizes["K"]]
    return functional.linear(x, matrix, bias)


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **options: float) -> Tensor:
    y = (a.T if options.get("transA") else a) @ (b.T if options.get("transB") else b)
    y = y * options.get("alpha", 1)
    return y if c is None else y + c * options.get("beta", 1)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
) -> Tensor:
    _require(q_num_heads == kv_num_heads and query.ndim == 3)
    q, k, v = (x.unflatten(2, (q_num_heads, -1)).transpose(1, 2) for x in (query, key, value))
    return (
        functional.scaled_dot_product_attention(q, k, v, mask, scale=scale).movedim(1, 2).flatten(2)
    )


def _layer_norm(
    x: Tensor, gain: Tensor, bias: Tensor | None = None, *, axis: int = -1, **options: float
) -> Tensor:
    shape = x.shape[axis:]
    bias = None if bias is None else bias.expand(shape)
    return functional.layer_norm(x, shape, gain.expand(shape), bias, options.get("epsilon", 1e-5))


def _rms_norm(x: Tensor, gain: Tensor, *, axis: int = -1, **options: float) -> Tensor:
    return functional.rms_norm(x, x.shape[axis:], eps=options.get("epsilon", 1e-5)) * gain


def _batch_norm(
    x: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **options: float
) -> Tensor:
    _require(not options.get("training_mode"))
    return functional.batch_norm(x, mean, variance, gain, bias, eps=options.get("epsilon", 1e-5))


def _padding(x: Tensor, window: dict[str, Any], fill: float | None) -> tuple[Tensor, list[int]]:
    """Return the input, and the padding for both ends. Uneven padding is added here."""
    _require(window.get("auto_pad", "NOTSET") in ("NOTSET", "VALID"))
    rank = x.ndim - 2
    pads = [*window.get("pads", [0] * 2 * rank)]
    if pads[:rank] == pads[rank:]:
        return x, pads[:rank]
    _require(fill is not None)
    return _pad(x, pads, fill, range(2, x.ndim)), [0] * rank


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **window: Any) -> Tensor:
    x, pads = _padding(x, window, 0)
    strides, dilations = window.get("strides", 1), window.get("dilations", 1)
    convolve = getattr(functional, f"conv{x.ndim - 2}d")
    return convolve(x, weight, bias, strides, pads, dilations, window.get("group", 1))


def _max_pool(x: Tensor, *, kernel_shape: Ints, ceil_mode: int = 0, **window: Any) -> Tensor:
    x, pads = _padding(x, window, -torch.inf)
    strides, dilations = window.get("strides", 1), window.get("dilations", 1)
    pool = getattr(functional, f"max_pool{x.ndim - 2}d")
    return pool(x, kernel_shape, strides, pads, dilations, bool(ceil_mode))


def _average_pool(x: Tensor, *, kernel_shape: Ints, ceil_mode: int = 0, **window: Any) -> Tensor:
    _require({*window.get("dilations", [1])} == {1})
    counts_padding = bool(window.get("count_include_pad"))
    x, pads = _padding(x, window, 0 if counts_padding else None)
    pool = getattr(functional, f"avg_pool{x.ndim - 2}d")
    return pool(x, kernel_shape, window.get("strides", 1), pads, bool(ceil_mode), counts_padding)


def _pad(
    x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Tensor:
    _require(mode == "constant")
    pads, ends = _ints(pads), [0] * 2 * x.ndim
    for index, axis in enumerate(_ints(axes) or range(x.ndim)):
        at = 2 * (x.ndim - 1 - axis % x.ndim)
        ends[at : at + 2] = pads[index], pads[index + len(pads) // 2]
    return functional.pad(x, ends, value=0 if value is None else float(value))


def _reduce(
    how: Callable[..., Tensor],
    x: Tensor,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    _require(_ints(axes) or not noop_with_empty_axes)
    return how(x, dim=_ints(axes) or [*range(x.ndim)], keepdim=bool(keepdims))


def _reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(_ints(shape))])


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    rank = x.ndim + len(axes := _ints(axes))
    return reduce(torch.unsqueeze, sorted(axis % rank for axis in axes), x)


def _split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0
) -> Sequence[Tensor]:
    _require(split is not None or num_outputs)
    return x.chunk(num_outputs, axis) if split is None else x.split(_ints(split), axis)


def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    starts, window = _ints(starts), [slice(None)] * x.ndim
    axes, steps = _ints(axes) or range(len(starts)), _ints(steps) or [1] * len(starts)
    _require(min(steps) > 0)
    for axis, *bounds in zip(axes, starts, _ints(ends), steps, strict=True):
        window[axis] = slice(*slice(*bounds).indices(x.shape[axis]))
    return x[tuple(window)]


def _gather(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    taken = x.index_select(axis, index.reshape(-1) % x.shape[axis])
    return taken.reshape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


def _cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    _require(to == ir.DataType.FLOAT)
    return x.float()


OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name.lower())
        for name in (
            *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Reciprocal", "Exp", "Log"),
            *("Sin", "Cos", "Erf", "Tanh", "Sigmoid", "Relu", "Where", "MatMul"),
        )
    },
    # Its slope at zero is infinite.
    "Sqrt": lambda x: x.clamp(min=1e-30).sqrt(),
    "Sum": lambda *terms: reduce(torch.add, terms),
    "Min": lambda *terms: reduce(torch.minimum, terms),
    "Max": lambda *terms: reduce(torch.maximum, terms),
    "Clip": _clip,
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Softplus": functional.softplus,
    "Mish": functional.mish,
    "HardSwish": functional.hardswish,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "Gemm": _gemm,
    "Einsum": lambda *terms, equation: torch.einsum(equation, *terms),
    "Attention": _attention,
    "Conv": _conv,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean([*range(2, x.ndim)], keepdim=True),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda x, gain, bias, epsilon=1e-5: functional.group_norm(
        x, x.shape[1], gain, bias, epsilon
    ),
    "LpNormalization": lambda x, axis=-1, p=2: functional.normalize(x, p, axis),
    "ReduceSum": partial(_reduce, torch.sum),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceL2": partial(_reduce, torch.linalg.vector_norm),
    "Identity": lambda x: x,
    "Cast": _cast,
    "Shape": lambda x, start=0, end=None: x.new_tensor(x.shape[start:end], dtype=torch.int64),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:])),
    "Transpose": lambda x, perm=None: x.permute(perm or [*range(x.ndim)][::-1]),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_ints(axes)),
    "Unsqueeze": _unsqueeze,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, _ints(shape))),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": lambda x, index, axis=0: x.gather(axis, index % x.shape[axis]),
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "com.microsoft.QuickGelu": lambda x, alpha=1.702: x * (alpha * x).sigmoid(),
    "com.microsoft.MatMulIntegerToFloat": _integer_matmul,
    "com.microsoft.MatMulNBits": _block_matmul,
}
