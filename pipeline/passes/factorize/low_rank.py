"""Low-rank factorization: ``x @ W ≈ (x @ W V) @ Vᵀ``, with the main directions of the output in V.

With ``C = LLᵀ`` the covariance of ``x``, those are the right singular vectors of ``LᵀW``, and the
squares of the singular values that are dropped add up to the error.
"""

import numpy as np
from scipy.fft import dct

from pipeline.passes.quantize.calibration.covariance import Moments
from pipeline.targets.costs import LANES

# The share of the inputs that are assumed to be isotropic noise, unlike the calibration data.
_UNSEEN = 0.02


def factors(
    matrix: np.ndarray, moments: Moments, gain: np.ndarray, error: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the thinnest factors that lose at most ``error`` of the output's variance.

    ``gain`` is that of the normalization which the input comes from.
    """
    assert moments.covariance is not None
    unseen = np.diag(_UNSEEN * np.square(gain, dtype=np.float64))
    seen = moments.covariance[0].astype(np.float64)
    variances, axes = np.linalg.eigh(seen + unseen)
    whitened = (axes * np.sqrt(variances.clip(0))).T @ matrix
    energies, directions = np.linalg.eigh(whitened @ whitened.T)
    signal = energies.sum() - np.diag(unseen) @ np.square(matrix).sum(axis=1)
    needed = max(int((energies.cumsum() > error * signal).sum()), 1)
    rank = min(-(-needed // LANES) * LANES, len(energies))
    sizes = np.sqrt(energies[-rank:].clip(1e-12 * energies[-1] + 1e-30))
    basis = whitened.T @ directions[:, -rank:] / sizes
    # Each factor takes half of the spread between the directions, and a rotation evens out the
    # channels between the two. No other split adds less rounding noise.
    root = np.sqrt(sizes)
    down, up = (dct(x, norm="ortho") for x in (matrix @ basis / root, basis * root))
    return down.astype(np.float32), up.T.astype(np.float32)
