"""Symmetric scales for ``[groups, inputs, outputs]`` weights, and rounding to the nearest level."""

import numpy as np

from pipeline.core.quant_spec import QuantSpec

_SLAB_ELEMENTS, _SLAB_ALIGNMENT = 2**22, 256
_HALF = np.finfo(np.float16)


def slabs(matrix: np.ndarray, elements: int | None = None) -> list[slice]:
    """Cut the columns into runs to work on in turn, since one matrix can be half of a model."""
    columns = (elements or _SLAB_ELEMENTS) // matrix[..., 0].size
    width = max(columns // _SLAB_ALIGNMENT, 1) * _SLAB_ALIGNMENT
    return [slice(start, start + width) for start in range(0, matrix.shape[-1], width)]


def minmax_scales(
    matrix: np.ndarray,
    spec: QuantSpec,
    least: np.ndarray | float | None = None,
    row_scale: np.ndarray | None = None,
) -> np.ndarray:
    """Return the finest scales that clip nothing, once the rows are multiplied by ``row_scale``."""
    parts = (matrix[..., columns] for columns in slabs(matrix))
    if row_scale is not None:
        parts = (part * row_scale[:, np.newaxis] for part in parts)
    scales = np.concatenate([_finest(part, spec) for part in parts], axis=-1)
    if spec.block_size:
        # Rounded up to float16 numbers, so that a later conversion to float16 changes no weight.
        halves = scales.clip(_HALF.smallest_subnormal, _HALF.max).astype(np.float16)
        halves = np.where(halves < scales, np.nextafter(halves, _HALF.max), halves)
        scales = np.maximum(halves, scales, dtype=np.float32)
    if least is not None:
        scales = np.maximum(scales, least)
    if spec.granularity == "tensor":
        scales = np.full_like(scales, scales.max())
    return (np.where(scales > 1e-30, scales, 1) if least is None else scales).astype(np.float32)


def _finest(matrix: np.ndarray, spec: QuantSpec) -> np.ndarray:
    groups, inputs, outputs = matrix.shape
    blocks = matrix.reshape(groups, -1, spec.block_size or inputs, outputs)
    scales = np.abs(blocks).max(axis=2) / spec.largest
    if spec.pair_limit is None:
        return scales
    return np.maximum(scales, np.abs(np.add(*_pairs(blocks))).max(2, initial=0) / spec.pair_limit)


def _pairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    paired = matrix.shape[-2] // 2 * 2
    return matrix[..., 0:paired:2, :], matrix[..., 1:paired:2, :]


def spread(scales: np.ndarray, inputs: int) -> np.ndarray:
    """Repeat ``[groups, blocks, outputs]`` scales so that they broadcast against the weights."""
    return scales if scales.shape[1] == 1 else scales.repeat(inputs // scales.shape[1], axis=1)


def nearest_levels(exact: np.ndarray, spec: QuantSpec) -> np.ndarray:
    """Return the nearest integers that respect the pair limit."""
    values = np.rint(exact).clip(spec.lowest, spec.largest)
    if spec.pair_limit is not None:
        even, odd = _pairs(values)
        over = np.nonzero(np.abs(even + odd) > spec.pair_limit)
        total = even[over] + odd[over]
        limit = np.sign(total) * spec.pair_limit
        even[over] -= np.trunc((total - limit) / 2)
        odd[over] = limit - even[over]
    return values


def round_to_nearest(matrix: np.ndarray, scales: np.ndarray, spec: QuantSpec) -> np.ndarray:
    values = np.empty_like(matrix, np.min_scalar_type(-spec.largest))
    for columns in slabs(matrix):
        exact = matrix[..., columns] / spread(scales[..., columns], matrix.shape[1])
        values[..., columns] = nearest_levels(exact, spec)
    return values
