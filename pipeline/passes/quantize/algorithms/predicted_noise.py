"""The noise that rounding adds to a layer's own output, as a share of that output's variance.

With ``C`` the covariance of the input, weights ``w`` give the variance ``wᵀCw``, and their rounding
error ``e`` adds ``eᵀCe``. Rounding the input at a scale ``d`` adds ``|w|² d² / 12``.
"""

from typing import Any

import numpy as np

from pipeline.passes.quantize.algorithms.rounding import minmax_scales
from pipeline.passes.quantize.calibration.covariance import Moments
from pipeline.passes.quantize.plan import LayerPlan

# A few of a wide layer's outputs speak for all.
_MOST_OUTPUTS = 64
_TINY = 1e-30


def convolution_noise(plan: LayerPlan[Any], moments: Moments) -> float:
    """Predict the noise of a convolution whose weights have been rounded."""
    assert plan.rounded and moments.covariance is not None
    covariance, matrix = moments.covariance, plan.layer.matrix
    # GPTQ has damped the diagonal.
    np.einsum("gkk->gk", covariance)[:] = moments.variance[:, 0]
    some = np.s_[..., :: -(-matrix.shape[-1] // _MOST_OUTPUTS)]
    exact = np.ascontiguousarray(matrix[some])
    error = plan.rounded.values[some] * plan.rounded.scales[some] - exact
    signal, noise = (np.sum(x * (covariance @ x), dtype=np.float64) for x in (exact, error))
    noise += np.square(exact, dtype=np.float64).sum() * plan.input.scale**2 / 12
    return float(np.nan_to_num(noise / max(signal, noise, _TINY), nan=1))


def embedding_noise(plan: LayerPlan[Any]) -> float:
    """Predict the noise of a table whose rows are all looked up equally often."""
    matrix = plan.layer.matrix
    scales = minmax_scales(matrix, plan.weights, least=_TINY).astype(np.float64)
    energy = np.einsum("gkn,gkn->", matrix, matrix, dtype=np.float64)
    return float(np.square(scales).mean() / 12 * matrix.size / max(energy, _TINY))
