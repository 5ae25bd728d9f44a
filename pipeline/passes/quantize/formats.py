"""The integers and operators that a recipe's options ask for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.passes.quantize import Quantize

PAIR_LIMIT = 128
# The one block size that all of CUDA's MatMulNBits kernels take.
CUDA_BLOCK = 32
NOT_LISTED = "its type is not among the recipe's operators"


@dataclass(frozen=True)
class Levels:
    """The integers that activations are rounded to."""

    dtype: str = "uint8"
    symmetric: bool = False

    @property
    def intervals(self) -> int:
        return 2 ** np.iinfo(self.dtype).bits - 1

    def step(self, low: Any, high: Any) -> Any:
        """For a range that holds zero, or for arrays of them."""
        if self.symmetric:
            return np.maximum(-low, high) / (self.intervals // 2)
        return (high - low) / self.intervals

    def zero_point(self, low: float, step: float) -> int:
        below = self.intervals // 2 + 1 if self.symmetric else round(-low / step)
        return np.iinfo(self.dtype).min + min(below, self.intervals)


@dataclass(frozen=True)
class WeightFormat:
    """Weights are always rounded symmetrically, and worked on as int8."""

    dtype: str = "int8"
    largest: int = 127
    per_channel: bool = True
    can_saturate: bool = True
    """Whether a kernel may add two neighbouring products in 16 bits."""
    block: int | None = None
    """How many of a column's weights share a scale, if not all."""

    @property
    def pair_limit(self) -> int:
        return PAIR_LIMIT if self.can_saturate else 2 * self.largest

    @property
    def zero_point(self) -> int:
        return 0 if self.dtype == "int8" else self.largest + 1

    def stored(self, values: np.ndarray) -> np.ndarray:
        return values.view(np.uint8) + np.uint8(self.zero_point) if self.zero_point else values

    def stored_scales(self, scales: np.ndarray) -> np.ndarray:
        return scales if self.per_channel else np.asarray(scales.flat[0])

    def zero_points(self, scales: np.ndarray) -> np.ndarray:
        return np.full(self.stored_scales(scales).shape, self.zero_point, self.dtype)

    def shared(self, steps: np.ndarray) -> np.ndarray:
        """The channels' finest steps, made equal where they have one scale."""
        return steps if self.per_channel else np.full_like(steps, steps.max())


@dataclass(frozen=True)
class Format:
    target: str = "cpu"
    qdq: bool = False
    levels: Levels = Levels()
    weights: WeightFormat = WeightFormat()
    calibration: str | None = None
    operators: tuple[str, ...] | None = None

    @classmethod
    def of(cls, options: Quantize) -> "Format":
        tensorrt, cuda = options.target == "tensorrt", options.target == "cuda"
        levels = Levels(
            options.activation_type or ("int8" if tensorrt else "uint8"),
            tensorrt or bool(options.symmetric),
        )
        dtype = "uint8" if cuda else options.weight_type or "int8"
        weights = WeightFormat(
            dtype,
            largest=63 if options.reduce_range else 127,
            per_channel=options.per_channel is not False,
            # Also for signed activations: the CPU, which checks a model for TensorRT too, moves
            # them to uint8.
            can_saturate=dtype == "int8" and levels.dtype in ("uint8", "int8"),
            block=CUDA_BLOCK if cuda else None,
        )
        operators = options.operators and tuple(sorted(set(options.operators)))
        qdq = options.is_static
        return cls(options.target, qdq, levels, weights, options.calibration, operators)

    @property
    def is_weight_only(self) -> bool:
        return self.target == "cuda"

    @property
    def has_wide_activations(self) -> bool:
        return self.levels.dtype in ("uint16", "int16")

    def allows(self, op_type: str) -> bool:
        # A spatial mean is respelled as pooling, so either name stands for both.
        means = {"ReduceMean", "GlobalAveragePool"}
        names = means if op_type in means else {op_type}
        return self.operators is None or not names.isdisjoint(self.operators)

    def describe(self, name: str, scheme: str) -> dict[str, Any]:
        """A layer's entry in the report. 16-bit activations have no integer kernel."""
        is_rounded = scheme in ("static", "per_token")
        return {
            "name": name,
            "activations": scheme,
            "activation_type": self.levels.dtype if is_rounded else "float",
            "weight_type": self.weights.dtype,
            "computes_in": "int8" if is_rounded and not self.has_wide_activations else "float",
        }
