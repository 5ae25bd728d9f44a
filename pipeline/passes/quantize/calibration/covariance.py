"""The mean and covariance of the rows that a layer multiplies by its matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.passes.quantize.activations import Smoothing
from pipeline.passes.quantize.calibration import Observers, Runs
from pipeline.passes.quantize.layers import Layer

# More rows than this for a layer cost time and do not improve its rounding.
_ROWS, _LEAST_ROWS_PER_RUN = 8192, 32
# Rows are multiplied in blocks, because each MatMul rewrites the whole covariance.
_BLOCK_ROWS = 768
_ROUND_BYTES = 640 * 2**20


@dataclass(frozen=True)
class Moments:
    mean: np.ndarray
    """``[groups, 1, inputs]``, as is the variance."""
    variance: np.ndarray
    rows: int
    covariance: np.ndarray | None = None
    """``[groups, inputs, inputs]``"""

    def smoothed(self, smoothing: Smoothing) -> "Moments":
        scale = smoothing.scale
        covariance = None if self.covariance is None else self.covariance / np.outer(scale, scale)
        return Moments(smoothing.apply(self.mean), self.variance / scale**2, self.rows, covariance)

    def about_zero(self) -> "Moments":
        """Return the moments of a layer that has no bias to take up the mean's error."""
        mean, covariance = self.mean, self.covariance
        if covariance is not None:
            covariance += mean.swapaxes(1, 2) * mean
        return Moments(np.zeros_like(mean), self.variance + mean**2, self.rows, covariance)


class CovarianceObserver:
    def __init__(self, layer: Layer, rows_per_run: int) -> None:
        groups, inputs, _ = layer.matrix.shape
        self._layer, self._rows_per_run = layer, rows_per_run
        self._random = np.random.default_rng(0)
        self._pending: list[np.ndarray] = []
        self._pivot = np.zeros((groups, 1, inputs), np.float32)
        self._sums = np.zeros((groups, 1, inputs))
        self._gram = np.zeros((groups, inputs, inputs), np.float32)
        self._rows = 0

    def observe(self, tensor: np.ndarray) -> None:
        rows = self._layer.rows(tensor, self._rows_per_run, self._random)
        finite = np.isfinite(rows).all(axis=(0, 2))
        self._pending.append(rows if finite.all() else rows[:, finite])
        if sum(part.shape[1] for part in self._pending) >= _BLOCK_ROWS:
            self._flush()

    def _flush(self) -> None:
        parts, self._pending = self._pending, []
        if not any(part.size for part in parts):
            return
        block = np.concatenate(parts, axis=1)
        if not self._rows:
            # Measured from zero, a large mean would drown the variance in float32.
            self._pivot = block.mean(axis=1, keepdims=True)
        block -= self._pivot
        self._sums += block.sum(axis=1, keepdims=True, dtype=np.float64)
        self._gram += block.swapaxes(1, 2) @ block
        self._rows += block.shape[1]

    def result(self) -> Moments:
        """Return the moments of the rows that were seen. This uses up the observer."""
        self._flush()
        offset = (self._sums / max(self._rows, 1)).astype(np.float32)
        covariance = self._gram
        covariance /= max(self._rows, 1)
        covariance -= offset.swapaxes(1, 2) * offset
        variance = np.einsum("gkk->gk", covariance)[:, np.newaxis].copy()
        return Moments(self._pivot + offset, variance, self._rows, covariance)


def observe_covariances(
    runs: Runs, layers: Sequence[Layer], others: Observers = ()
) -> Iterator[dict[int, CovarianceObserver]]:
    """Observe the layers' inputs, and after each pass yield the observers by their layer's place.

    It may take several passes, since a 3×3 layer's covariance is nine times its weights. ``others``
    share the first pass.
    """
    for places in _rounds(layers):
        seen = _observers(runs, layers, places)
        runs.show([*others, *((layers[place].input, seen[place].observe) for place in places)])
        others = ()
        yield seen


def sweep_covariances(
    runs: Runs, layers: Sequence[Layer]
) -> Iterator[dict[int, CovarianceObserver]]:
    """Do the same for a large model in a single pass, and yield the observers of each stage."""
    for values, results in runs.by_stage():
        seen = _observers(runs, layers, [at for at, x in enumerate(layers) if x.input in values])
        for tensors in results:
            for place in seen:
                seen[place].observe(tensors[layers[place].input])
        yield seen


def _observers(
    runs: Runs, layers: Sequence[Layer], places: Sequence[int]
) -> dict[int, CovarianceObserver]:
    rows = max(_ROWS // runs.count(), _LEAST_ROWS_PER_RUN)
    return {place: CovarianceObserver(layers[place], rows) for place in places}


def fit_one_pass(layers: Sequence[Layer]) -> bool:
    return len(list(_rounds(layers))) == 1


def _rounds(layers: Sequence[Layer]) -> Iterator[range]:
    start = total = 0
    for place, layer in enumerate(layers):
        groups, inputs, _ = layer.matrix.shape
        size = groups * inputs**2 * np.dtype(np.float32).itemsize
        if total and total + size > _ROUND_BYTES:
            yield range(start, place)
            start, total = place, 0
        total += size
    yield range(start, len(layers))
