"""The integer forms that a recipe's options ask for, among those that its target takes."""

from dataclasses import dataclass, replace

from pipeline.core.quant_spec import QuantSpec
from pipeline.passes.quantize import Method, Quantize
from pipeline.targets.kernels import EmitterName, Kernels, LayerKind

# Two inputs of up to 255 times weights that add up to this fit in 16 bits: 255 × 128 < 2¹⁵. That
# costs far less than halving every weight's range.
_PAIR_LIMIT = 128
# The fastest first.
_BLOCK_SIZES = (64, 32, 16)
# The first opsets with QuantizeLinear, with a scale for each channel, with one for each block, and
# with 16 bits.
_PAIR_OPSET, CHANNEL_OPSET, BLOCK_OPSET, WIDE_OPSET = 10, 13, 21, 21
# The first in which ReduceMax takes its axes as an input.
TOKEN_OPSET = 18


@dataclass(frozen=True)
class Config:
    kernels: Kernels
    emitter: EmitterName
    weights: QuantSpec
    static: QuantSpec | None
    per_token: QuantSpec | None
    method: Method | None
    """How static ranges are chosen, if the recipe says."""
    operators: tuple[str, ...] | None
    old_opset: int | None = None
    """The model's own, if it cannot be raised to the emitter's."""
    has_kernels: bool = True
    """If not, weights are only stored as int8."""
    bits: int = 8
    """The bits of the weights of the linear layers that need no more."""
    has_blocks: bool = False
    """Whether the kernel that rounds blocks of its input is to be had, and fits the options."""

    @classmethod
    def of(cls, options: Quantize) -> "Config":
        kernels = options.kernels
        emitter, weights = kernels.emitter, kernels.weights
        static, per_token = kernels.static, kernels.per_token
        if options.is_static and per_token:
            emitter, per_token = "qdq", None
        if static and (dtype := options.activation_type):
            static = replace(static, bits=int(dtype.lstrip("uint")), signed=dtype[0] != "u")
        if static and options.symmetric is not None:
            static = replace(static, symmetric=options.symmetric)
        if options.weight_type == "uint8":
            weights = replace(weights, signed=False)
        if options.reduce_range:
            weights = replace(weights, bits=weights.bits - 1)
        if options.per_channel is False:
            weights = replace(weights, granularity="tensor")
        # Every target gets the limit, since any file may end up on x86 without VNNI. That goes for
        # signed inputs too, which x86 moves to uint8.
        if weights.signed and static and static.bits <= 8:
            weights = replace(weights, pair_limit=_PAIR_LIMIT)
        operators = options.operators and tuple(sorted(set(options.operators)))
        config = cls(kernels, emitter, weights, static, per_token, options.calibration, operators)
        is_plain = replace(weights, pair_limit=None) == kernels.weights
        has_blocks = emitter == "fused" and (kernels.has_fast_blocks or options.bits < 8)
        return replace(config, bits=options.bits, has_blocks=is_plain and has_blocks)

    def at_opset(self, opset: int, calibrated: bool) -> "Config":
        """Return the forms that remain for a model that has to keep this opset."""
        has_pairs = opset >= _PAIR_OPSET and self.static is not None and self.static.bits <= 8
        weights = self.weights
        if has_pairs and opset < CHANNEL_OPSET:
            weights = replace(weights, granularity="tensor")
        has_kernels = has_pairs and calibrated
        config = replace(self, weights=weights, per_token=None, has_blocks=False, bits=8)
        return replace(config, old_opset=opset, has_kernels=has_kernels)

    def in_blocks(self, width: int, bits: int = 8, finest: bool = False) -> QuantSpec | None:
        """Return the weights' form in blocks for a layer with this many inputs, if any."""
        if self.weights.block_size:
            return replace(self.weights, bits=bits)
        sizes = _BLOCK_SIZES[finest or bits < 8 :] if self.has_blocks else ()
        size = next((size for size in sizes if width % size == 0), None)
        return QuantSpec(bits, False, granularity="block", block_size=size) if size else None

    def refusal(self, kind: LayerKind, op_type: str) -> str | None:
        """Say why the recipe or the target wants such a layer in float, if either does."""
        if not self.allows(op_type):
            return "its type is not among the recipe's operators"
        return self.kernels.missing.get(kind)

    def allows(self, op_type: str) -> bool:
        # A spatial mean is respelled as pooling, so either name stands for both.
        means = {"ReduceMean", "GlobalAveragePool"}
        names = means if op_type in means else {op_type}
        return self.operators is None or not names.isdisjoint(self.operators)
