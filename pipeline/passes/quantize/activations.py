"""How a tensor becomes integers at run time. No scheme lets one row affect another."""

from dataclasses import dataclass

import numpy as np

from pipeline.core.quant_spec import QuantSpec

TINY = 1e-20


@dataclass(frozen=True)
class Smoothing:
    """``x @ W + b = ((x − shift) / scale) @ (scale · W) + (b + shift @ W)``, for each channel."""

    shift: np.ndarray
    scale: np.ndarray
    needs_mul: bool = False
    """Whether nothing before the layer can absorb the scale."""

    @property
    def rescales(self) -> bool:
        return bool((self.scale != 1).any())

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.shift) / self.scale

    def absorb(self, matrix: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bias = bias + self.shift @ matrix
        return matrix * self.scale[:, np.newaxis] if self.rescales else matrix, bias


@dataclass(frozen=True)
class ActivationPlan:
    spec: QuantSpec | None = None
    """The form of the integers. With none, the tensor stays in float."""
    scale: float = 0
    """The scale of a static spec. A dynamic one follows each row's largest value."""
    zero_point: int = 0
    lower_bound: float | None = None
    """The least value, as GELU has one. Per-token scales then cover the positive side alone."""
    smoothing: Smoothing | None = None
    noise: float | None = None
    """What it and the weights' rounding add to the layer's output, as a share of its variance."""

    @classmethod
    def static(
        cls, spec: QuantSpec, low: float, high: float, headroom: float = 1
    ) -> "ActivationPlan":
        low, high = min(float(low), 0), max(float(high), 0)
        scale = float(spec.scale(low, high)) if high - low > TINY else 1.0
        return cls(spec, scale * headroom, spec.zero_point(low, scale))

    @classmethod
    def per_token(cls, spec: QuantSpec, lower_bound: float | None = None) -> "ActivationPlan":
        """Plan a scale for each row.

        Rows share a zero point. A low one leaves nearly all the levels to the positive side.
        """
        if lower_bound is None:
            return cls(spec, zero_point=spec.middle)
        return cls(spec, zero_point=16 if lower_bound else 0, lower_bound=lower_bound)

    @classmethod
    def per_block(cls, weights: QuantSpec) -> "ActivationPlan":
        """Plan an input that the kernel rounds itself, in the same blocks as the weights."""
        return cls(QuantSpec(granularity="block", block_size=weights.block_size, dynamic=True))

    @property
    def scheme(self) -> str:
        """Return the scheme's name in recipes and reports."""
        if self.spec is None:
            return "float"
        return f"per_{self.spec.granularity}" if self.spec.dynamic else "static"

    @property
    def positive_levels(self) -> int:
        assert self.spec is not None
        return self.spec.middle + self.spec.largest - self.zero_point

    @property
    def least_scale(self) -> float:
        """Return the least scale at which the levels still reach down to the lower bound."""
        return max(-(self.lower_bound or 0) / max(self.zero_point, 1), TINY)

    def row_scales(self, rows: np.ndarray) -> np.ndarray:
        """Return the scales that these rows would get, as ``[rows, blocks]``."""
        if self.spec is None or not self.spec.dynamic:
            return np.full((len(rows), 1), self.scale)
        rows = rows.reshape(len(rows), -1, self.spec.block_size or rows.shape[1])
        largest = (np.abs(rows) if self.lower_bound is None else rows).max(axis=2)
        return np.maximum(largest / self.positive_levels, self.least_scale)
