"""The standard form: QuantizeLinear and DequantizeLinear around float operators, to be fused.

The other forms override where they differ. A ``build_`` method only adds nodes, and a ``write_``
method puts them in the layers' place.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from pipeline.core.paging import page_out
from pipeline.core.progress import track
from pipeline.core.quant_spec import QuantSpec
from pipeline.graph.edit import Builder, operand
from pipeline.graph.files import tidy
from pipeline.graph.linear import build_linear
from pipeline.passes.quantize.algorithms.weights import quantize_weights
from pipeline.passes.quantize.config import CHANNEL_OPSET, TOKEN_OPSET, WIDE_OPSET, Config
from pipeline.passes.quantize.emit import pairs, storage
from pipeline.passes.quantize.layers.convolution import Convolution
from pipeline.passes.quantize.layers.embedding import Embedding
from pipeline.passes.quantize.layers.linear import Tie
from pipeline.passes.quantize.plan import LayerPlan, LinearPlan, Plan, QuantizedWeights, quantized

_READ_IN_FLOAT = "a float operator reads the table too, so int8 would only add a copy"


class Operands(NamedTuple):
    source: ir.Value
    weight: ir.Value
    scales: np.ndarray
    bias: np.ndarray
    tie: Tie


class Emitter:
    def __init__(self, config: Config) -> None:
        self.config = config

    @property
    def opset(self) -> int:
        is_wide = self.config.static is not None and self.config.static.bits > 8
        return WIDE_OPSET if is_wide else TOKEN_OPSET if self.config.per_token else CHANNEL_OPSET

    def respell(self, model: ir.Model) -> bool:
        """Rewrite operators before convolutions are calibrated. Return whether any changed."""
        return False

    def computes_in(self, plan: LayerPlan[Any]) -> str:
        """Return what a written layer computes in. 16-bit activations have no integer kernel."""
        spec = plan.input.spec
        if spec is None or spec.bits > 8:
            return "float"
        return "float on x86" if spec.signed and self._is_unfused_if_signed(plan) else "int8"

    def _is_unfused_if_signed(self, plan: LayerPlan[Any]) -> bool:
        """Tell whether the layer would run in float on x86 if its input were signed.

        On x86 the runtime fuses only the signed tensors that it can turn into unsigned ones.
        """
        return isinstance(plan.layer, Convolution) and pairs.meets_a_fork(plan.layer.node)

    # Convolutions

    def write_convolutions(self, plan: Plan) -> None:
        if not plan.region:
            return
        for convolution in quantized(plan.convolutions):
            layer = convolution.layer
            layer.set_parameters(*self._build_parameters(Builder(layer.node), convolution))
        self._write_region(plan)
        pairs.shield_pooling(plan.model.graph)
        if self.config.static and self.config.static.dtype == "int8":
            pairs.shield_signed_tensors(plan.model)
        tidy(plan.model)
        plan.model_key.append("with integer convolutions")

    def build_convolution(self, builder: Builder, plan: LayerPlan[Convolution]) -> ir.Value:
        source = pairs.build_pair(builder, plan.layer.input, plan.input)
        attributes = {name: item.value for name, item in plan.layer.node.attributes.items()}
        return builder.op("Conv", source, *self._build_parameters(builder, plan), **attributes)

    def rounded_results(self, plan: Plan) -> Iterator[tuple[str, ir.Value]]:
        """Return the region's results, each with the last convolution before it."""
        names = {x.layer.node: x.layer.name for x in quantized(plan.convolutions)}
        owners: dict[ir.Value, str] = {}
        for op in plan.region:
            earlier = (name for value, name in reversed(owners.items()) if value in op.inputs)
            if owner := names.get(op.node) or next(earlier, None):
                owners[op.output] = owner
                yield owner, op.output

    def _write_region(self, plan: Plan) -> None:
        pairs.surround_region(plan.region, plan.ranges)

    def _build_parameters(
        self, builder: Builder, plan: LayerPlan[Convolution]
    ) -> tuple[ir.Value, ir.Value]:
        layer, spec, rounded = plan.layer, plan.weights, _weights(plan)
        values = storage.stored_values(layer.as_weight(rounded.values), spec)
        weight = builder.constant(values, f"{layer.name}.weight")
        bias = builder.constant(self._bias(plan, rounded).reshape(-1), f"{layer.name}.bias")
        scales = storage.stored_scales(rounded.scales, spec)
        zero_points = storage.zero_points(scales, spec)
        weight = builder.op("DequantizeLinear", weight, scales, zero_points, **_axis(spec, 0))
        if bias.dtype == ir.DataType.INT32:
            bias_scales = scales * np.float32(plan.input.scale)
            bias = builder.op("DequantizeLinear", bias, bias_scales, **_axis(spec, 0))
        return weight, bias

    def _bias(self, plan: LayerPlan[Convolution], rounded: QuantizedWeights) -> np.ndarray:
        return np.rint(rounded.bias / rounded.scales / plan.input.scale).astype(np.int32)

    # Linear layers

    def write_linears(self, plan: Plan) -> None:
        for linear in plan.linears:
            layer, smoothing = linear.layer, linear.input.smoothing
            if smoothing and linear.norm_fold:
                linear.norm_fold.apply(smoothing)
            if smoothing and smoothing.needs_mul:
                scaled = Builder(layer.node).op("Mul", layer.input, 1 / smoothing.scale)
                layer.node.replace_input_with(0, scaled)
        for linear in track(plan.linears, "Quantizing", len(plan.linears)):
            layer, builder = linear.layer, Builder(linear.layer.node)
            if not linear.float_reason:
                layer.linear.replace(self.build_linear(builder, linear, layer.input, linear.tie))
            elif linear.moments and not linear.tie:
                # Its neighbours' smoothing may have changed its weights.
                layer.node.name = None
                layer.linear.replace(_build_in_float(builder, linear))
        # The replaced weights' pages would otherwise stay until the garbage is collected.
        page_out()
        tidy(plan.model)

    def build_linear(
        self, builder: Builder, plan: LinearPlan, source: ir.Value, tie: Tie | None
    ) -> ir.Value:
        """Build a quantized linear layer on ``source``, which is its input after smoothing."""
        rounded, tie = _weights(plan), tie or Tie()
        tie.stored = tie.stored or _store(builder, plan, rounded, tie)
        bias = rounded.bias.reshape(-1).astype(np.float32)
        operands = Operands(source, tie.stored, rounded.scales, bias, tie)
        return self._build_matmul(builder, plan, operands)

    def _build_matmul(self, builder: Builder, plan: LinearPlan, operands: Operands) -> ir.Value:
        (source, weight, scales, bias, _), linear, spec = operands, plan.layer.linear, plan.weights
        row_scales, input = None, plan.input
        if input.spec and input.spec.dynamic:
            # ``x @ W = s · ((x / s) @ W)``, and ``x / s`` has a fixed range.
            row_scales, input = (
                pairs.build_row_scales(builder, source, plan),
                replace(input, scale=1),
            )
            source = builder.op("Div", source, row_scales)
        source = pairs.build_pair(builder, source, input)
        parameters = storage.stored_scales(scales, spec), storage.zero_points(scales, spec)
        weight = builder.op("DequantizeLinear", weight, *parameters, **_axis(spec, 1))
        matmul = builder.node("MatMul", [source, weight], 1)
        matmul.name = plan.layer.name
        if row_scales is not None:
            result = builder.op("Mul", matmul.outputs[0], row_scales)
            return builder.op("Add", result, bias) if bias.any() else result
        # ONNX Runtime would join the MatMul and a plain Add into a Gemm, which runs in float, or at
        # fixed shapes fails to load. It does so for a bias of two axes only if the input has two.
        if any(value.shape and len(value.shape) > 2 for value in (linear.input, linear.output)):
            return builder.op("Add", matmul.outputs[0], bias[np.newaxis])
        return builder.op("Sub", matmul.outputs[0], -bias)

    # Embeddings

    def write_embeddings(self, plan: Plan) -> None:
        """Write the embeddings.

        Call this after the linear layers, which may read the tables too.
        """
        for embedding in quantized(plan.embeddings):
            if embedding.layer.has_other_readers:
                plan.keep_float([embedding.layer.name], _READ_IN_FLOAT)
            else:
                storage.write_lookups(embedding.layer, *_rows(embedding), embedding.weights)

    def build_lookup(self, builder: Builder, plan: LayerPlan[Embedding], node: ir.Node) -> ir.Value:
        stored = storage.store_rows(builder, plan.layer.name, *_rows(plan), plan.weights)
        return storage.build_lookup(builder, *stored, operand(node, 1), plan.weights)


def _axis(spec: QuantSpec, axis: int) -> dict[str, Any]:
    return {} if spec.granularity == "tensor" else {"axis": axis}


def _weights(plan: LayerPlan[Any]) -> QuantizedWeights:
    return plan.rounded or quantize_weights(plan, plan.moments)


def _rows(plan: LayerPlan[Embedding]) -> tuple[np.ndarray, np.ndarray]:
    rounded = _weights(plan)
    return storage.stored_values(rounded.values[0].T, plan.weights), rounded.scales


def _build_in_float(builder: Builder, plan: LinearPlan) -> ir.Value:
    matrix, bias = plan.parameters()
    return build_linear(builder, plan.layer.input, matrix[0], bias.reshape(-1), plan.layer.name)


def _store(builder: Builder, plan: LayerPlan[Any], rounded: QuantizedWeights, tie: Tie) -> ir.Value:
    """Store a weight as ``[inputs, outputs]``, or as ``[outputs, blocks, bytes of a block]``."""
    spec, tied = plan.weights, tie.embedding
    values = storage.stored_values(rounded.values[0], spec)
    if spec.block_size:
        values = values.T.reshape(values.shape[1], -1, spec.block_size)
    if spec.bits == 4:
        values = values[..., ::2] | values[..., 1::2] << 4
    if tied is None:
        return builder.constant(values, f"{plan.layer.name}.weight")
    if spec.block_size:
        stored, tie.scales = storage.write_lookups(tied, values, rounded.scales, spec)
        return stored
    # The runtime transposes the embedding as it loads.
    return builder.op("Transpose", storage.write_lookups(tied, values.T, rounded.scales, spec)[0])
