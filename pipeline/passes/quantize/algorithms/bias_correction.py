"""Bias correction: with ``mean(x) @ (W − rounded W)`` added, the output is right on average."""

import numpy as np

from pipeline.passes.quantize.algorithms.rounding import slabs, spread

# The last bit of a sum depends on where the matrix is cut, so only the largest ones are.
_ELEMENTS = 2**27


def mean_error(
    matrix: np.ndarray, values: np.ndarray, scales: np.ndarray, input_mean: np.ndarray
) -> np.ndarray:
    means = []
    for columns in slabs(matrix, _ELEMENTS):
        each = spread(scales[..., columns], matrix.shape[1])
        restored = np.multiply(values[..., columns], each, order="C")
        means.append(input_mean @ np.subtract(matrix[..., columns], restored, out=restored))
    return np.concatenate(means, axis=-1)
