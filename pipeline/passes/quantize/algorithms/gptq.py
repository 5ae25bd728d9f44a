"""GPTQ: error-compensating rounding, within the pair limit.

With ``C`` the covariance of the input, a weight error ``e`` adds the variance ``eᵀCe = |Lᵀe|²`` to
the output, where ``C = LLᵀ``. ``L`` is triangular, so going from the last row to the first, each
weight can be rounded so as to cancel what the rows before it left in its own term.
"""

import numpy as np

from pipeline.core.quant_spec import QuantSpec
from pipeline.passes.quantize.algorithms.rounding import spread
from pipeline.passes.quantize.calibration.covariance import Moments

_DAMPING = 0.01
_BLOCK = 64


def gptq(
    matrix: np.ndarray,
    scales: np.ndarray,
    spec: QuantSpec,
    moments: Moments,
    input_scale: float = 0,
) -> np.ndarray:
    """Round ``[groups, inputs, outputs]`` weights to integers. This uses up the covariance."""
    groups, inputs, outputs = matrix.shape
    covariance = _damped(moments, input_scale)
    # The inputs that vary most are rounded first, while many weights are left to make up for them.
    order = np.argsort(np.einsum("gkk->k", covariance), kind="stable")
    factor = np.linalg.cholesky(covariance.take(order, 1).take(order, 2))
    factor /= np.einsum("gkk->gk", factor)[:, np.newaxis].copy()
    exact = (matrix / spread(scales, inputs)).take(order, 1)
    # Errors are carried in the first block's units, and each row converts them to its own.
    units, block = scales / scales[:, :1], spec.block_size or inputs
    errors = np.zeros_like(exact)
    # The spare row is the partner of the last one, when their number is odd.
    values = np.zeros((groups, inputs + 1, outputs), np.float32)
    for end in range(inputs, 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        from_earlier = factor[:, end:, start:end].swapaxes(1, 2) @ errors[:, end:]
        for row in range(end - 1, start - 1, -1):
            unit = units[:, order[row] // block]
            carried = factor[:, np.newaxis, row + 1 : end, row] @ errors[:, row + 1 : end]
            target = exact[:, row] + from_earlier[:, row - start] / unit + carried[:, 0] / unit
            level = np.rint(target)
            if limit := spec.pair_limit:
                partner = values[:, order[row] ^ 1]
                level = level.clip(-limit - partner, limit - partner)
            values[:, order[row]] = level = level.clip(spec.lowest, spec.largest)
            errors[:, row] = (exact[:, row] - level) * unit
    return values[:, :inputs].astype(np.min_scalar_type(-spec.largest))


def _damped(moments: Moments, input_scale: float) -> np.ndarray:
    """Trust correlations less when there were few rows to estimate them from."""
    assert moments.covariance is not None
    variances = np.einsum("gkk->gk", moments.covariance)
    doubt = 0.25 * variances.shape[1] / max(moments.rows, 1)
    floor = _DAMPING * variances.mean(axis=1, keepdims=True) + max(input_scale**2 / 12, 1e-30)
    variances += doubt * variances + floor
    return moments.covariance
