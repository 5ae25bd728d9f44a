"""Quantizing a model's layers to int8, or their weights to four bits."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from pipeline.core.artifact import Artifact, PassResult, Precision
from pipeline.core.options import Text
from pipeline.evaluate.metrics import Scorer
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Context, Pass, PassRun, Quantizer
from pipeline.targets import TARGETS, TargetName
from pipeline.targets.base import DEFAULT_TARGET, Target
from pipeline.targets.kernels import Kernels, LayerKind
from pipeline_runtime.errors import listing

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
Method = Literal["minmax", "percentile", "entropy"]
Scheme = Literal["static", "per_token", "per_block"]
# The values that a choice leaves to other options.
Limits = dict[str, tuple[Any, ...]]

EMBEDDING = "table"
"""What reports give as an embedding's scheme."""
SMALL_CONSTANTS = "biases, scales and other small constants"

_MIN_SNR_DB, _MOST_SNR_DB = 20.0, 100
# This halves the error that the check allows.
_STRICTER_DB = 6
# A warning is given if more than this share of the weights stays in float.
_NOTABLE_SHARE = 0.05
_KINDS: dict[Operator, LayerKind] = {
    "MatMul": "linear",
    "Gemm": "linear",
    "Gather": "embedding",
    "Conv": "convolution",
}
_LIMITS: list[tuple[str, Any, str, Limits]] = [
    (
        "mode",
        "dynamic",
        "each token is scaled to uint8 at run time",
        {"activation_type": ("uint8",), "symmetric": (), "calibration": ()},
    ),
    ("mode", "dynamic", "there is no calibration data to check on", {"min_snr_db": (0,)}),
    (
        "bits",
        4,
        "each block of weights, and of their input, has a scale of its own",
        {"mode": ("auto", "dynamic"), "activation_type": (), "symmetric": (), "calibration": ()}
        | {"weight_type": (), "per_channel": (True,), "reduce_range": (False,)},
    ),
    (
        "activation_type",
        "int8",
        "no kernel multiplies signed activations by unsigned weights",
        {"weight_type": ("int8",)},
    ),
]


def _limits_of(kernels: Kernels) -> Limits:
    limits: Limits = {}
    if (static := kernels.static) is None:
        limits |= {"mode": ("auto", "dynamic"), "activations": ({},)}
        limits |= {"activation_type": (), "symmetric": (), "calibration": ()}
    elif kernels.per_token is None:
        limits |= {"mode": ("auto", "static"), "bits": (8,)}
    elif kernels.emitter == "qdq":
        limits["bits"] = (8,)
    if kernels.only and static:
        limits |= {"activation_type": (static.dtype,), "symmetric": (static.symmetric,)}
    if kernels.only:
        limits["weight_type"] = ("int8",)
    if kernels.weights.block_size:
        limits |= {"per_channel": (True,), "reduce_range": (False,)}
    return limits


class QuantizedLayer(BaseModel, frozen=True):
    name: str
    activations: str
    activation_type: str
    weight_type: str
    computes_in: str
    smoothed: bool = False
    equalized: bool = False
    noise: float | None = None

    @property
    def precision(self) -> Precision:
        return "int4" if self.weight_type == "uint4" else "int8"

    @property
    def kind(self) -> str:
        if self.activations == EMBEDDING:
            return "embeddings"
        elsewhere = f", run in {self.computes_in}" if self.computes_in != "int8" else ""
        return f"layers, {self.activations.replace('_', '-')} activations{elsewhere}"


class QuantizeResult(PassResult, frozen=True):
    mode: str
    target: str
    layers: list[QuantizedLayer]
    left_in_float: dict[str, list[str]]
    """The layers' names, by reason."""
    float_bytes: dict[str, int] = Field(default_factory=dict)
    """The bytes of every float constant in the model, by reason."""
    int8_bytes: int = 0
    """The bytes of all integer weights, those of four bits too."""
    rotated_norms: int = 0
    """The normalizations that read a rotated residual stream."""
    weak_layers: list[str] = Field(default_factory=list)
    """The layers that the check on calibration samples took out of the integer kernels."""
    slow_layers: list[str] = Field(default_factory=list)
    """The layers that the cost model took out of the integer kernels."""
    is_refined: bool = False
    """Whether it was built again, with GPTQ, because it passed that check narrowly."""
    old_opset: int | None = None
    """The model's own, if it could not be raised."""

    def precision(self, before: Precision) -> Precision:
        return min((layer.precision for layer in self.layers), default=before)

    def steps(self) -> Iterator[tuple[str, str]]:
        if self.rotated_norms:
            yield "rotation", f"of the residual stream, through {self.rotated_norms} normalizations"
        for (precision, kind), count in Counter((x.precision, x.kind) for x in self.layers).items():
            yield precision, f"{count} {kind}"
        if self.slow_layers:
            yield "run in float", f"{listing(self.slow_layers, limit=3)}: int8 would be slower"
        if self.is_refined:
            yield "GPTQ", "the first build passed the check narrowly, and this one has less noise"
        for reason, names in self.left_in_float.items():
            size = f" ({self.float_bytes[reason]:,} bytes)" if reason in self.float_bytes else ""
            yield "left in float", f"{listing(names, limit=3)}: {reason}{size}"
        if rest := self.float_bytes.get(SMALL_CONSTANTS):
            yield "left in float", f"{SMALL_CONSTANTS} ({rest:,} bytes)"

    def warnings(self, name: str) -> Iterator[str]:
        if not self.layers:
            yield "No layer was quantized."
        if self.old_opset:
            yield (
                f"The model cannot be raised from opset {self.old_opset}, so it got only the int8 "
                "forms which that opset has. Export it again at opset 18 or later for the others."
            )
        if self.weak_layers:
            yield (
                f"Calibration showed that int8 is too coarse for {listing(self.weak_layers)}, so "
                f"{'it computes' if len(self.weak_layers) == 1 else 'they compute'} in float."
            )
        sizes = {why: n for why, n in self.float_bytes.items() if why != SMALL_CONSTANTS}
        precision = self.precision("int8")
        as_floats = self.int8_bytes * (8 if precision == "int4" else 4)
        if (total := sum(sizes.values())) > _NOTABLE_SHARE * (total + as_floats):
            largest = max(sizes, key=sizes.__getitem__)
            yield (
                f"{total:,} bytes of weights stayed in float, beside {self.int8_bytes:,} in "
                f"{precision}. The largest part is "
                f"{listing(self.left_in_float[largest], limit=3)}: {largest}."
            )

    @property
    def schemes(self) -> dict[str, str]:
        return {layer.name: layer.activations for layer in self.layers}

    @property
    def noise(self) -> dict[str, float]:
        # Without calibration only some layers have a prediction, and their shares would mislead.
        known = {layer.name: layer.noise for layer in self.layers if layer.noise is not None}
        return known if all(layer.name in known for layer in self.layers) else {}


@Registry.register_pass("quantize")
class Quantize(Quantizer):
    result_type = QuantizeResult
    reuses = ("calibration", "plans", "rotated", "bits")

    mode: Literal["auto", "static", "dynamic"] = "auto"
    """auto: the best scheme for each layer. static: standard QDQ only. dynamic: no calibration."""
    bits: Literal[8, 4] = 8
    """The bits of the linear layers' weights. With 4, the layers that need more keep 8."""
    keep_float: tuple[Text, ...] = ()
    """Layers to leave in float, by their own name, a parent module's, or a glob."""
    activations: dict[Text, Scheme] = Field(default_factory=dict)
    """Linear layers, named in the same way, whose activation scheme is not left to auto."""
    min_snr_db: float | None = Field(None, ge=0, le=_MOST_SNR_DB, strict=True)
    """Layers stay in float until the outputs reach this. 20 in auto mode at 8 bits; 0 is off."""
    target: TargetName = DEFAULT_TARGET
    """The provider whose kernels the int8 form is for."""
    activation_type: Literal["uint8", "int8", "uint16", "int16"] | None = None
    """The type that activations are rounded to. Any but uint8 implies static mode."""
    weight_type: Literal["int8", "uint8"] | None = None
    """uint8 weights are int8 ones moved up by their zero point."""
    per_channel: bool | None = None
    """false gives each weight or embedding one scale."""
    reduce_range: bool | None = None
    """true holds weights to seven bits."""
    symmetric: bool | None = None
    """Whether activation ranges are centred on zero. Implies static mode."""
    calibration: Method | None = None
    """How activation ranges are chosen. Implies static mode."""
    operators: tuple[Operator, ...] | None = None
    """Only operators of these types are quantized."""

    @property
    def kernels(self) -> Kernels:
        return TARGETS[self.target].kernels

    @property
    def asks_for_static(self) -> bool:
        """Tell whether the recipe wants standard QDQ, by its mode or by an option that needs it."""
        return (
            self.mode == "static"
            or self.activation_type not in (None, "uint8")
            or self.symmetric is not None
            or self.calibration is not None
        )

    @property
    def is_static(self) -> bool:
        """Tell whether the result is standard QDQ, as the recipe asks or as the target needs."""
        kernels = self.kernels
        return self.asks_for_static or (kernels.static is not None and kernels.per_token is None)

    @model_validator(mode="after")
    def _can_be_combined(self) -> Self:
        if self.target not in TARGETS:
            return self  # a script's, which is checked once the script has run
        kernels = self.kernels
        own = "target", self.target, kernels.only or "it has no such kernel", _limits_of(kernels)
        for option, choice, reason, limits in (own, *_LIMITS):
            for other, allowed in limits.items() if getattr(self, option) == choice else ():
                if (value := getattr(self, other)) not in (None, *allowed):
                    given, chosen = json.dumps(value), json.dumps(choice)
                    raise ValueError(
                        f"{other}: {given} cannot go with {option}: {chosen}, as {reason}"
                    )
        if self.activations and self.mode != "auto":
            raise ValueError(f"activations cannot be chosen in mode {self.mode!r}")
        if self.activations and self.is_static:
            raise ValueError("activations cannot be chosen: the other options imply mode 'static'")
        layers = [name for name, kind in _KINDS.items() if kind not in kernels.missing]
        if self.operators is not None and not set(layers) & set(self.operators):
            raise ValueError(f"operators must hold one of {', '.join(layers)} for {self.target}")
        return self

    @property
    def needs_calibration(self) -> bool:
        return self.mode != "dynamic"

    @property
    def has_static_ranges(self) -> bool:
        return self.needs_calibration and self.kernels.static is not None and self.bits == 8

    @property
    def is_for_default_target(self) -> bool:
        return self.target in TARGETS and TARGETS[self.target].is_default

    @property
    def chooses_schemes(self) -> bool:
        return self.mode == "auto" and not self.activations

    @property
    def snr_floor(self) -> float:
        """Return the floor of the check. It is zero, and so off, if the recipe chose the form."""
        if self.min_snr_db is not None:
            return self.min_snr_db
        is_default = self.chooses_schemes and not self.asks_for_static and self.bits == 8
        return _MIN_SNR_DB if is_default else 0

    def unchecked(self) -> Self:
        return self.model_copy(update={"min_snr_db": 0}) if self.snr_floor else self

    def gentler(self, result: PassResult) -> Iterator[Pass]:
        """Yield the pass at eight bits, and then with a stricter check."""
        wide = self.model_copy(update={"bits": 8})
        if self.bits != 8:
            yield wide
        floor = max(wide.snr_floor + _STRICTER_DB, _MIN_SNR_DB)
        if self.needs_calibration and floor <= _MOST_SNR_DB:
            yield wide.model_copy(update={"min_snr_db": floor})

    def key(self, context: Context) -> Any:
        return [self.model_dump(), repr(self.kernels)]

    def for_target(self, target: Target) -> tuple[Pass, list[str]]:
        """Adapt the pass to a target, and warn of the options that its kernels cannot honour."""
        if not self.is_for_default_target:
            return self, []
        kept: dict[str, Any] = {"target": target.name}
        dropped = []
        for name, value in self.model_dump(exclude_defaults=True).items():
            try:
                Quantize(**kept, **{name: value})
                kept[name] = value
            except ValidationError:
                dropped.append(name)
        warning = f"The int8 form for {target.name} ignores quantize's {listing(dropped)}."
        return Quantize(**kept), [warning] if dropped else []

    def with_schemes(self, schemes: Mapping[str, str]) -> Self:
        kept = [name for name, scheme in schemes.items() if scheme == "float"]
        chosen = {name: scheme for name, scheme in schemes.items() if name not in kept}
        update = {"keep_float": (*self.keep_float, *kept), "activations": self.activations | chosen}
        return self.model_copy(update=update)

    def layer_errors(
        self,
        parent: Artifact,
        context: Context,
        scorer: Scorer,
        only: Mapping[str, str] | None = None,
    ) -> dict[tuple[str, str], float]:
        from pipeline.passes.quantize.effects import layer_effects

        wanted = list(only.items()) if only else None
        return layer_effects(parent, self, context.calibration, scorer, context.cache, wanted)

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.quantize.apply import quantize

        return quantize(run.parent, self, run.context.calibration, run.context.cache, run.output)
