"""What is to become of each layer. The planner drafts it, algorithms improve it, an emitter writes.

Until the emitter's turn, the model still computes in float what it did before.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, Self, TypeVar

import numpy as np
import onnx_ir as ir

from pipeline.core.quant_spec import QuantSpec
from pipeline.passes.quantize.activations import ActivationPlan, Smoothing
from pipeline.passes.quantize.calibration.covariance import Moments
from pipeline.passes.quantize.config import Config
from pipeline.passes.quantize.layers import Layer
from pipeline.passes.quantize.layers.convolution import Convolution
from pipeline.passes.quantize.layers.embedding import Embedding
from pipeline.passes.quantize.layers.folding import NormFold
from pipeline.passes.quantize.layers.linear import LinearLayer, Tie
from pipeline.passes.quantize.layers.region import IntegerOp

L = TypeVar("L", bound=Layer)
Rounding = Literal["nearest", "gptq"]


@dataclass(frozen=True)
class QuantizedWeights:
    values: np.ndarray
    """``[groups, inputs, outputs]``, signed however they are to be stored."""
    scales: np.ndarray
    """``[groups, blocks, outputs]``"""
    bias: np.ndarray
    """``[groups, 1, outputs]``, in float64."""


@dataclass(eq=False)
class LayerPlan(Generic[L]):
    layer: L
    weights: QuantSpec
    input: ActivationPlan = field(default_factory=ActivationPlan)
    rounding: Rounding = "nearest"
    may_gain_bias: bool = True
    """Whether a layer without a bias may get one. On a GPU that would be one more launch."""
    float_reason: str | None = None
    """Why it stays in float after all. It still shares in its neighbours' smoothing."""
    asked_scheme: str | None = None
    tie: Tie | None = None
    in_blocks: QuantSpec | None = None
    """The weights that it gets instead, if calibration shows the need."""

    # The rest comes from calibration.
    moments: Moments | None = None
    """The moments of its input before smoothing."""
    alternatives: list[ActivationPlan] = field(default_factory=list)
    """The best plan for its input under each scheme."""
    norm_fold: NormFold | None = None
    """What takes its input's smoothing. Of the layers that share one, the first holds it."""
    column_folds: list[tuple[slice, Smoothing]] = field(default_factory=list)
    """The smoothing of later layers that its own columns take."""
    equalized: bool = False
    rounded: QuantizedWeights | None = None
    """The integers, where rounding needed a covariance. Others are rounded as they are written."""

    def parameters(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the smoothed matrix and bias. They are not kept, to save memory."""
        matrix, bias = self.layer.matrix, self.layer.bias
        if self.input.smoothing:
            matrix, bias = self.input.smoothing.absorb(matrix, bias)
        for columns, later in self.column_folds:
            matrix, bias = matrix.copy(), bias.copy()
            matrix[..., columns] /= later.scale
            bias[..., columns] = later.apply(bias[..., columns])
        return matrix, bias

    def variants(self) -> list[Self]:
        """Return the layer's plan under each scheme, as if its neighbours were unchanged."""
        inputs = sorted(self.alternatives, key=lambda input: input.scheme)
        return [replace(self, input=input, column_folds=[]) for input in inputs] or [self]


LinearPlan = LayerPlan[LinearLayer]


def quantized(plans: Iterable[LayerPlan[L]]) -> list[LayerPlan[L]]:
    return [plan for plan in plans if not plan.float_reason]


@dataclass
class Plan:
    model: ir.Model
    model_key: list[str]
    """Names the model as it is now, in the cache."""
    config: Config
    convolutions: list[LayerPlan[Convolution]] = field(default_factory=list)
    linears: list[LinearPlan] = field(default_factory=list)
    embeddings: list[LayerPlan[Embedding]] = field(default_factory=list)
    eight_bits: Collection[str] = ()
    """The layers that four bits would harm most. They are smoothed as if they had four."""
    rotated_norms: int = 0
    left_in_float: dict[str, list[str]] = field(default_factory=dict)
    """Names by reason. Those that no kernel takes have no LayerPlan."""
    computes_in_float: dict[str, str] = field(default_factory=dict)
    """Reasons by name, for layers whose weights may still be stored as int8."""
    region: list[IntegerOp] = field(default_factory=list)
    ranges: dict[ir.Value, ActivationPlan] = field(default_factory=dict)
    """The range of each tensor of the region."""
    per_token_gain: float | None = None
    """If set, inputs get per-token scales wherever those cut the noise by this factor."""

    @property
    def layers(self) -> list[LayerPlan[Any]]:
        return [*self.convolutions, *self.linears, *self.embeddings]

    def keep_float(self, names: Iterable[str], reason: str) -> None:
        if names := self._take_out(names, reason):
            self.left_in_float.setdefault(reason, []).extend(names)

    def compute_in_float(self, names: Iterable[str], reason: str) -> None:
        self.computes_in_float |= dict.fromkeys(self._take_out(names, reason), reason)

    def _take_out(self, names: Iterable[str], reason: str) -> list[str]:
        names = set(names)
        for plan in self.linears:
            # A tied weight is stored once, so its two uses stay in float together.
            tied = plan.tie and plan.tie.embedding
            if tied and names & (both := {plan.layer.name, tied.name}):
                names |= both
        for layer in self.layers:
            if layer.layer.name in names:
                layer.float_reason = reason
        return sorted(names)
