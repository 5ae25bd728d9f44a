"""From a layer's plan to its integers: scales, rounding and bias correction, for every kind."""

from typing import Any

import numpy as np

from pipeline.passes.quantize.algorithms.gptq import gptq
from pipeline.passes.quantize.algorithms.range_search import block_scales, clipped_scales
from pipeline.passes.quantize.algorithms.rounding import (
    minmax_scales,
    round_to_nearest,
    slabs,
    spread,
)
from pipeline.passes.quantize.calibration.covariance import Moments
from pipeline.passes.quantize.plan import LayerPlan, QuantizedWeights

# The last bit of a sum depends on where the matrix is cut, so only the largest ones are.
_ELEMENTS = 2**27


def quantize_weights(plan: LayerPlan[Any], moments: Moments | None) -> QuantizedWeights:
    spec, (matrix, bias) = plan.weights, plan.parameters()
    if moments and plan.input.smoothing:
        moments = moments.smoothed(plan.input.smoothing)
    if moments and not (plan.may_gain_bias or bias.any()):
        moments = moments.about_zero()
    if spec.lowest < -spec.largest:
        scales = block_scales(matrix, spec, moments.variance if moments else None)
    else:
        scales = minmax_scales(matrix, spec, plan.layer.least_scales(bias, plan.input.scale))
    if moments and moments.covariance is not None and plan.rounding == "gptq":
        values = gptq(matrix, scales, spec, moments, plan.input.scale)
    else:
        # The largest of a block's few weights is no outlier.
        if moments and not plan.tie and not spec.block_size:
            scales = clipped_scales(matrix, scales, spec, moments.variance)
        values = round_to_nearest(matrix, scales, spec)
    bias = bias.astype(np.float64)
    if moments:
        bias += _bias_correction(matrix, values, scales, moments.mean)
    return QuantizedWeights(values, scales, bias)


def _bias_correction(
    matrix: np.ndarray, values: np.ndarray, scales: np.ndarray, input_mean: np.ndarray
) -> np.ndarray:
    """Return ``mean(x) @ (W − rounded W)``, with which the output is right on average."""
    means = []
    for columns in slabs(matrix, _ELEMENTS):
        each = spread(scales[..., columns], matrix.shape[1])
        restored = np.multiply(values[..., columns], each, order="C")
        means.append(input_mean @ np.subtract(matrix[..., columns], restored, out=restored))
    return np.concatenate(means, axis=-1)
