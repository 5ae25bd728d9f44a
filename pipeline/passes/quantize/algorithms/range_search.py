"""Range search: clipping the tails costs their excess, and buys a finer scale for all the rest."""

import numpy as np
import onnx_ir as ir

from pipeline.core.quant_spec import QuantSpec
from pipeline.graph.edit import is_op, sole_reader
from pipeline.passes.quantize import Method
from pipeline.passes.quantize.activations import TINY, ActivationPlan
from pipeline.passes.quantize.algorithms.rounding import nearest_levels, slabs
from pipeline.passes.quantize.calibration import never_finite
from pipeline.passes.quantize.calibration.histogram import Histogram
from pipeline.passes.quantize.layers.region import IntegerOp, gate_branches

# Fewer values for a channel than this say too little about the range of unseen ones.
ENOUGH_ROWS, HEADROOM = 512, 1.25
# A gate is made from an image's mean, which an unusual colour or light moves far beyond what
# calibration saw. The layers after it average out the rounding, so a wide range costs little.
_GATE_HEADROOM = 3.0
_WEIGHT_SHARES = (1.0, 0.93, 0.86, 0.79)
_BLOCK_SHARES = (1.14, 1.08, 1.03, 1.0, 0.97, 0.94, 0.91, 0.87, 0.83)
_HALF = np.finfo(np.float16)
_ACTIVATION_SHARES = np.geomspace(1, 1 / 16, 49)
# Large activations carry more than their share of the result, and unseen data has more of them.
_CLIPPING_COST = 8.0
# The 99.999th percentile, as in ONNX Runtime's own quantizer.
_CLIPPED_SHARE = 1e-5
_EVEN_BINS, _THRESHOLD_STRIDE = 2048, 16


def clipped_scales(
    matrix: np.ndarray, scales: np.ndarray, spec: QuantSpec, input_variance: np.ndarray
) -> np.ndarray:
    """Return the weights' scales with the least output error, given how much each input varies."""

    def errors_of(columns: slice) -> list[np.ndarray]:
        part = np.ascontiguousarray(matrix[..., columns])
        tried = (scales[..., columns] * share for share in _WEIGHT_SHARES)
        return [
            input_variance @ np.square(nearest_levels(part / s, spec) * s - part) for s in tried
        ]

    errors = np.concatenate([errors_of(columns) for columns in slabs(matrix)], axis=-1)
    if spec.granularity == "tensor":
        errors = errors.sum(axis=(1, 2, 3))
    return scales * np.array(_WEIGHT_SHARES, np.float32)[errors.argmin(axis=0)]


def block_scales(matrix: np.ndarray, spec: QuantSpec, variance: np.ndarray | None) -> np.ndarray:
    """Return the scale with the least error for each block of weights that have few levels.

    A scale's sign puts the block's extreme on the side that has one more level.
    """
    (groups, inputs, _), size = matrix.shape, spec.block_size or 1
    weights = np.ones(inputs, np.float32) if variance is None else variance + np.mean(variance)
    weights = weights.reshape(groups, -1, 1, size)

    def best_of(columns: slice) -> np.ndarray:
        blocks = np.ascontiguousarray(matrix[..., columns]).reshape(*weights.shape[:2], size, -1)
        low, high = blocks.min(axis=2, keepdims=True), blocks.max(axis=2, keepdims=True)
        widest = np.where(high > -low, high, low) / spec.lowest
        tried = np.stack([widest * share for share in _BLOCK_SHARES])
        # So that a later conversion to float16 changes no weight.
        halves = np.abs(tried).clip(_HALF.smallest_subnormal, _HALF.max).astype(np.float16)
        tried = np.copysign(halves, tried)
        errors = [weights @ (nearest_levels(blocks / s, spec) * s - blocks) ** 2 for s in tried]
        return np.take_along_axis(tried, np.argmin(errors, axis=0)[np.newaxis], 0)[0, :, :, 0]

    return np.concatenate([best_of(columns) for columns in slabs(matrix, 2**17)], axis=-1)


def region_ranges(
    region: list[IntegerOp],
    histograms: dict[ir.Value, Histogram],
    spec: QuantSpec,
    method: Method | None,
) -> dict[ir.Value, ActivationPlan]:
    ceilings = {op.output: op.ceiling for op in region}
    ranges, gating = {}, set() if method else gate_branches(region)
    for value, histogram in histograms.items():
        if not len(histogram.filled()[0]):
            raise never_finite(value)
        low, high = search_range(histogram, spec, method)
        if value in gating:
            low, high = _GATE_HEADROOM * histogram.low, _GATE_HEADROOM * histogram.high
        high = min(1.0 if high - low < TINY else high, ceilings.get(value) or np.inf)
        scale = float(np.float32(spec.scale(low, high)))
        ranges[value] = ActivationPlan(spec, scale, spec.zero_point(low, scale))
    for op in region:
        # With one range on both sides, the maximum is taken on the integers themselves.
        if is_op(op.node, "MaxPool"):
            ranges[op.output] = ranges[op.inputs[0]]
        # A float part is rounded straight to the join's range, and then only copied.
        for value in op.inputs if is_op(op.node, "Concat") else ():
            if value not in ceilings and sole_reader(value):
                ranges[value] = ranges[op.output]
    return ranges


def search_range(
    histogram: Histogram, spec: QuantSpec, method: Method | None = None
) -> tuple[float, float]:
    """Choose a tensor's range by the recipe's method, or else for the least squared error."""
    low, high = histogram.low, histogram.high
    values, counts = histogram.filled()
    if method is None:
        return _least_error(values, counts, spec, histogram.rows)
    if method == "minmax" or not values.any():
        return low, high
    if method == "entropy":
        one_sided = not spec.symmetric and (low == 0 or high == 0)
        levels = (spec.intervals + 1) // (1 if one_sided else 2)
        below = above = _least_divergent(np.abs(values), counts, levels)
    elif spec.symmetric:
        below = above = _cut(np.abs(values), counts, _CLIPPED_SHARE)
    else:
        below, above = (_cut(side, counts, _CLIPPED_SHARE / 2) for side in (-values, values))
    return max(low, -below), min(high, above)


def _least_error(
    values: np.ndarray, counts: np.ndarray, spec: QuantSpec, rows: int
) -> tuple[float, float]:
    lows, highs = np.outer([values.min(initial=0), values.max(initial=0)], _ACTIVATION_SHARES)
    # Sixteen bits have so many levels that headroom costs nothing, and clipping buys nothing.
    if rows < ENOUGH_ROWS or spec.bits > 8:
        return lows[0] * HEADROOM, highs[0] * HEADROOM
    below = np.maximum(lows[:, None] - values, 0) ** 2 @ counts
    above = np.maximum(values - highs[:, None], 0) ** 2 @ counts
    rounding = counts[values != 0].sum() * spec.scale(lows[:, None], highs) ** 2 / 12
    errors = _CLIPPING_COST * (below[:, None] + above) + rounding
    row, column = np.unravel_index(errors.argmin(), errors.shape)
    return lows[row], highs[column]


def _cut(values: np.ndarray, counts: np.ndarray, share: float) -> float:
    """Return the least value, from zero up, that at most this share of the others exceed."""
    return max(float(np.quantile(values, 1 - share, weights=counts, method="inverted_cdf")), 0)


def _least_divergent(sizes: np.ndarray, counts: np.ndarray, levels: int) -> float:
    """Return the threshold at which the clipped magnitudes are nearest their rounded form, by KL.

    Zero is exact in every range, so it is left out.
    """
    sizes, places = np.unique(sizes, return_inverse=True)
    totals = np.cumsum(np.bincount(places, counts) * (sizes > 0))
    edges = np.linspace(0, sizes[-1], _EVEN_BINS + 1)
    even = np.diff(np.interp(edges, np.r_[0, sizes], np.r_[0, totals])) / totals[-1]

    def divergence(end: int) -> float:
        kept, level = even[:end], np.arange(end) * min(levels, end) // end
        clipped = np.r_[kept[:-1], even[end - 1 :].sum()]
        # Not renormalized: otherwise a threshold that clips nearly everything would look perfect.
        rounded = (np.bincount(level, kept) / np.bincount(level))[level]
        seen = clipped > 0
        return clipped[seen] @ np.log(clipped[seen] / np.maximum(rounded[seen], 1e-30))

    ends = range(_EVEN_BINS, min(levels, _EVEN_BINS) - 1, -_THRESHOLD_STRIDE)
    return float(edges[min(ends, key=divergence)])
