"""The options of the quantize pass. Outside its package, which is slow to import."""

import json
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from pipeline.core.options import Options, Text

Operator = Literal[
    "MatMul",
    "Gemm",
    "Gather",
    "Conv",
    # These run in integers only next to a convolution.
    "Add",
    "Mul",
    "Concat",
    "Relu",
    "Clip",
    "LeakyRelu",
    "MaxPool",
    "AveragePool",
    "GlobalAveragePool",
    "ReduceMean",
]

_LAYERS = {
    "cpu": ("MatMul", "Gemm", "Gather", "Conv"),
    "cuda": ("MatMul", "Gemm", "Gather"),
    "tensorrt": ("MatMul", "Gemm", "Conv"),
}
# A choice, its consequence, and the values that it leaves to other options.
_LIMITS: list[tuple[str, str, str, dict[str, tuple[Any, ...]]]] = [
    (
        "target",
        "tensorrt",
        "TensorRT takes static, symmetric int8 only",
        {
            "mode": ("auto", "static"),
            "activation_type": ("int8",),
            "weight_type": ("int8",),
            "symmetric": (True,),
        },
    ),
    (
        "target",
        "cuda",
        "CUDA gets float activations, and int8 weights with a scale for each block",
        {
            "mode": ("auto", "dynamic"),
            "activations": ({},),
            "activation_type": (),
            "symmetric": (),
            "calibration": (),
            "weight_type": ("int8",),
            "per_channel": (True,),
            "reduce_range": (False,),
        },
    ),
    (
        "mode",
        "dynamic",
        "each token is scaled to uint8 at run time",
        {"activation_type": ("uint8",), "symmetric": (), "calibration": ()},
    ),
    (
        "activation_type",
        "int8",
        "no kernel multiplies signed activations by unsigned weights",
        {"weight_type": ("int8",)},
    ),
]


class Quantize(Options):
    mode: Literal["auto", "static", "dynamic"] = "auto"
    """auto: the best scheme for each layer. static: standard QDQ only. dynamic: no calibration."""
    keep_float: tuple[Text, ...] = ()
    """Layers to leave in float, by their own name, a parent module's, or a glob."""
    activations: dict[Text, Literal["static", "per_token"]] = Field(default_factory=dict)
    """Weight products, named in the same way, whose activation scheme is not left to auto."""
    target: Literal["cpu", "cuda", "tensorrt"] = "cpu"
    """The provider whose kernels the int8 form is for."""
    activation_type: Literal["uint8", "int8", "uint16", "int16"] | None = None
    """Any but uint8 implies static mode."""
    weight_type: Literal["int8", "uint8"] | None = None
    """uint8 weights are int8 ones moved up by their zero point."""
    per_channel: bool | None = None
    """false gives each weight or table one scale."""
    reduce_range: bool | None = None
    """true holds weights to seven bits."""
    symmetric: bool | None = None
    """Whether activation ranges are centred on zero. Implies static mode."""
    calibration: Literal["minmax", "percentile", "entropy"] | None = None
    """How activation ranges are chosen. Implies static mode."""
    operators: tuple[Operator, ...] | None = None
    """Only operators of these types are quantized."""

    @property
    def is_static(self) -> bool:
        """Whether the result is standard QDQ: by the mode, or because another option needs it."""
        return (
            self.mode == "static"
            or self.target == "tensorrt"
            or self.activation_type not in (None, "uint8")
            or self.symmetric is not None
            or self.calibration is not None
        )

    @model_validator(mode="after")
    def _can_be_combined(self) -> Self:
        for option, choice, reason, limits in _LIMITS:
            for other, allowed in limits.items() if getattr(self, option) == choice else ():
                if (value := getattr(self, other)) not in (None, *allowed):
                    given = f"{other}: {json.dumps(value)}"
                    raise ValueError(f'{given} cannot go with {option}: "{choice}", as {reason}')
        if self.activations and self.mode != "auto":
            raise ValueError(f"activations cannot be chosen in mode {self.mode!r}")
        if self.activations and self.is_static:
            raise ValueError("activations cannot be chosen: the other options imply mode 'static'")
        layers = _LAYERS[self.target]
        if self.operators is not None and not set(layers) & set(self.operators):
            raise ValueError(f"operators must hold one of {', '.join(layers)} for {self.target}")
        return self
