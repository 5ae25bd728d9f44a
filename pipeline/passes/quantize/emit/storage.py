"""Weights as they lie in the file, and looking rows up in them."""

import numpy as np
import onnx_ir as ir

from pipeline.core.quant_spec import QuantSpec
from pipeline.graph.edit import Builder, constant, ints, operand, replace
from pipeline.passes.quantize.layers.embedding import Embedding


def stored_values(values: np.ndarray, spec: QuantSpec) -> np.ndarray:
    return values if spec.signed else values.view(spec.dtype) + np.array(spec.middle, spec.dtype)


def stored_scales(
    scales: np.ndarray, spec: QuantSpec, shape: tuple[int, ...] = (-1,)
) -> np.ndarray:
    return np.asarray(scales.flat[0]) if spec.granularity == "tensor" else scales.reshape(shape)


def zero_points(scales: np.ndarray, spec: QuantSpec) -> np.ndarray:
    return np.full(stored_scales(scales, spec).shape, spec.middle, spec.dtype)


def store_rows(
    builder: Builder, name: str, values: np.ndarray, scales: np.ndarray, spec: QuantSpec
) -> tuple[ir.Value, ir.Value]:
    """Store a table and its scales.

    ``values`` is ``[rows, columns]``, or ``[rows, blocks, columns of a block]``.
    """
    scales = stored_scales(scales[0].T, spec, (len(values), -1))
    return builder.constant(values, name), builder.constant(scales, "row_scales")


def write_lookups(
    embedding: Embedding, values: np.ndarray, scales: np.ndarray, spec: QuantSpec
) -> tuple[ir.Value, ir.Value]:
    """Make an embedding's lookups read integers, and return the stored values and scales."""
    stored = store_rows(Builder(embedding.lookups[0]), embedding.name, values, scales, spec)
    for lookup in embedding.lookups:
        replace(lookup.outputs[0], build_lookup(Builder(lookup), *stored, operand(lookup, 1), spec))
    return stored


def build_lookup(
    builder: Builder, values: ir.Value, scales: ir.Value, ids: ir.Value, spec: QuantSpec
) -> ir.Value:
    """Build a lookup that turns only the rows which it reads back into floats."""
    op, row = builder.op, np.asarray(constant(values)).shape[1:]
    rows = op("Cast", op("Gather", values, ids), to=ir.DataType.FLOAT)
    if spec.middle:
        rows = op("Sub", rows, np.float32(spec.middle))
    scales = scales if spec.granularity == "tensor" else op("Gather", scales, ids)
    if len(row) == 1:
        return op("Mul", rows, scales)
    rows = op("Mul", rows, op("Unsqueeze", scales, ints(-1)))
    return op("Reshape", rows, op("Concat", op("Shape", ids), ints(row[0] * row[1]), axis=0))


def write_restored(value: ir.Value) -> float:
    """Store a constant as int8, and return its squared error as a share of its energy.

    The runtime restores it once, as it loads the model.
    """
    assert value.graph is not None
    restored, noise = build_restored(Builder(value.graph[0]), value)
    replace(value, restored)
    return noise


def build_restored(builder: Builder, value: ir.Value) -> tuple[ir.Value, float]:
    """Return a constant as it is restored from int8, and its relative squared error.

    Each of its two longest axes gets scales, so it does not matter which holds the outputs.
    """
    exact = np.asarray(constant(value))
    rest, scales = exact.astype(np.float32), []
    for axis in np.argsort(exact.shape, kind="stable")[-2:]:
        others = tuple(i for i in range(exact.ndim) if i != axis)
        largest = np.abs(rest).max(others, keepdims=True)
        scales.append(np.where(largest > 1e-30, largest, np.float32(1)))
        rest /= scales[-1]
    levels = np.float32(QuantSpec().largest)
    values = builder.constant(np.rint(rest * levels).astype(np.int8), f"{value.name}.int8")
    result = builder.op("Cast", values, to=ir.DataType.FLOAT)
    result = builder.op("Mul", builder.op("Mul", result, scales[1] / levels), scales[0])
    if exact.dtype != np.float32:
        result = builder.op("Cast", result, to=ir.DataType.from_numpy(exact.dtype))
    error = (np.asarray(constant(values)) / levels - rest) * scales[1] * scales[0]
    squares = [np.square(x, dtype=np.float32).sum(dtype=np.float64) for x in (error, exact)]
    return result, float(np.nan_to_num(squares[0] / max(squares[1], 1e-30)))
