"""Per-channel statistics of a linear layer's input."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.data.batches import Data
from pipeline.passes.quantize.activations import Smoothing
from pipeline.passes.quantize.calibration import Runs, never_finite
from pipeline.passes.quantize.calibration.covariance import Moments

_KEPT_ROWS = 256


@dataclass(frozen=True)
class Statistics:
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    rows: np.ndarray
    """A uniform sample of the rows."""
    row_count: np.ndarray

    @property
    def moments(self) -> Moments:
        return Moments(self.mean[None, None], self.variance[None, None], int(self.row_count))

    def smoothed(self, smoothing: Smoothing) -> "Statistics":
        low, high, mean, rows = map(smoothing.apply, (self.low, self.high, self.mean, self.rows))
        return Statistics(low, high, mean, self.variance / smoothing.scale**2, rows, self.row_count)


def pooled(parts: Sequence[Statistics]) -> Statistics:
    """Combine the statistics of several views of one tensor.

    The fullest gives all but the range.
    """
    fullest = max(parts, key=lambda part: int(part.row_count))
    low, high = np.min([p.low for p in parts], 0), np.max([p.high for p in parts], 0)
    return replace(fullest, low=low, high=high)


class _Observer:
    def __init__(self, width: int) -> None:
        self._low = np.full(width, np.inf, np.float32)
        self._high = np.full(width, -np.inf, np.float32)
        self._sums = np.zeros((2, width))
        self._rows = np.zeros((_KEPT_ROWS, width), np.float32)
        self._random = np.random.default_rng(0)
        self.count, self.is_reached = 0, False

    def observe(self, tensor: np.ndarray) -> None:
        rows = tensor.reshape(-1, len(self._low))
        self.is_reached |= bool(len(rows))
        if not np.isfinite(rows).all():
            # Padded positions may hold NaN that the model never reads.
            rows = rows[np.isfinite(rows).all(axis=1)]
        if not len(rows):
            return
        self._low = np.minimum(self._low, rows.min(axis=0))
        self._high = np.maximum(self._high, rows.max(axis=0))
        precise = rows.astype(np.float64)
        self._sums += precise.sum(axis=0), np.einsum("rc,rc->c", precise, precise)
        # Reservoir sampling: the n-th row takes one of the places with probability places / n.
        seen = self.count + np.arange(len(rows))
        places = np.where(seen < _KEPT_ROWS, seen, self._random.integers(0, seen + 1))
        self._rows[places[places < _KEPT_ROWS]] = rows[places < _KEPT_ROWS]
        self.count += len(rows)

    def result(self) -> Statistics:
        mean, mean_square = self._sums / max(self.count, 1)
        variance = np.maximum(mean_square - mean**2, 0).astype(np.float32)
        rows, count = self._rows[: self.count], np.array(self.count)
        return Statistics(self._low, self._high, mean.astype(np.float32), variance, rows, count)


def save(model: ir.Model, widths: dict[ir.Value, int], data: Data, folder: Path) -> None:
    """Observe each value over the data, and save the statistics in the order of ``widths``."""
    observers = {value: _Observer(width) for value, width in widths.items()}
    Runs(model, data, list(widths)).show([(v, o.observe) for v, o in observers.items()])
    for index, (value, observer) in enumerate(observers.items()):
        if observer.is_reached and not observer.count:
            raise never_finite(value)
        np.savez(folder / f"{index}.npz", **vars(observer.result()))


def load(folder: Path, index: int) -> Statistics:
    with np.load(folder / f"{index}.npz") as saved:
        return Statistics(*(saved[field.name] for field in fields(Statistics)))
