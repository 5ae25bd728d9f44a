"""The integer kernels that a target has. The defaults are those of ONNX Runtime's CPU provider."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pipeline.core.quant_spec import QuantSpec
from pipeline.targets.costs import Costs

LayerKind = Literal["linear", "embedding", "convolution", "other"]
"""``other`` layers have no integer kernel, and are only stored as int8."""
EmitterName = Literal["fused", "qdq", "qdq_inputs", "weight_only"]

PER_TENSOR = QuantSpec(signed=False, symmetric=False, granularity="tensor")
PER_TOKEN = QuantSpec(signed=False, symmetric=False, granularity="token", dynamic=True)

ROUNDS_BLOCKS = "pipeline.rounds_blocks"
"""The metadata key that says MatMulNBits computes in int8, which a profile does not show."""


@dataclass(frozen=True)
class Kernels:
    emitter: EmitterName = "fused"
    """The form that layers are written in: see ``passes/quantize/emit``."""
    weights: QuantSpec = field(default_factory=QuantSpec)
    static: QuantSpec | None = PER_TENSOR
    """The form of an input whose range is calibrated. With none, inputs stay in float."""
    per_token: QuantSpec | None = PER_TOKEN
    may_pad_channels: bool = False
    """Whether a runtime may pad an odd number of channels, and so pair a convolution's weights in
    another way than ONNX Runtime does. OpenVINO does."""
    has_fast_blocks: bool = True
    """Whether the kernel with a scale for each block is worth taking at eight bits."""
    costs: tuple[Costs, ...] = ()
    """The prices of each kind of CPU that may run the model. With none, every layer that has an
    integer kernel is taken to gain from it."""
    missing: Mapping[LayerKind, str] = field(default_factory=dict)
    """The kinds of layer that stay in float, each with the reason that the report gives."""
    only: str | None = None
    """If a recipe cannot choose other types than these, the reason that its error gives."""

    def __post_init__(self) -> None:
        if self.emitter != "qdq" and (self.emitter == "fused") != (self.per_token is not None):
            raise ValueError("per_token is for the emitters 'fused' and 'qdq', and None for others")
        if (self.emitter == "weight_only") != (self.static is None):
            raise ValueError("static is None for the emitter 'weight_only', and for no other")
