"""Writing a quantized layer into the graph."""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, constant, is_op, readers
from pipeline.graph.linear import Linear
from pipeline.passes.quantize.activations import Quantized, Scheme, Unrounded
from pipeline.passes.quantize.formats import Format, WeightFormat
from pipeline.passes.quantize.weights import Int8Weight

RUNTIME_DOMAIN = "com.microsoft"


def stored_values(weight: Int8Weight, form: WeightFormat) -> np.ndarray:
    """``[inputs, outputs]``, or ``[outputs, blocks, inputs of a block]``"""
    values = form.stored(weight.values)
    return values.T.reshape(values.shape[1], -1, form.block) if form.block else values


def build_product(
    builder: Builder,
    linear: Linear,
    source: ir.Value,
    scheme: Scheme,
    weight: ir.Value,
    scales: np.ndarray,
    form: Format,
) -> ir.Value:
    if isinstance(scheme, Unrounded):
        return _weight_only(builder, linear, source, weight, scales, form.weights)
    rounded = scheme.build(builder, source, len(linear.weight))
    return (_qdq if form.qdq else _fused)(builder, linear, rounded, weight, scales, form.weights)


def _fused(
    builder: Builder,
    linear: Linear,
    source: Quantized,
    weight: ir.Value,
    scales: np.ndarray,
    form: WeightFormat,
) -> ir.Value:
    """ONNX Runtime's own integer product, which scales and adds the bias as it writes."""
    # The kernel applies per-row scales after the bias, so there the bias needs its own Add.
    takes_bias = constant(source.scale) is not None
    zero_points = form.zero_points(scales) if form.zero_point else None
    inputs = [source.values, weight, source.scale, form.stored_scales(scales), source.zero_point]
    if takes_bias or form.zero_point:
        inputs += [zero_points, linear.bias] if takes_bias else [zero_points]
    product = builder.node("MatMulIntegerToFloat", inputs, 1, domain=RUNTIME_DOMAIN)
    product.name, result = linear.name, product.outputs[0]
    return result if takes_bias or not linear.bias.any() else builder.op("Add", result, linear.bias)


def _qdq(
    builder: Builder,
    linear: Linear,
    source: Quantized,
    weight: ir.Value,
    scales: np.ndarray,
    form: WeightFormat,
) -> ir.Value:
    """Standard operators only, which a runtime fuses into its integer product."""
    activation = builder.op("DequantizeLinear", source.values, source.scale, source.zero_point)
    restored = builder.op(
        "DequantizeLinear", weight, form.stored_scales(scales), form.zero_points(scales), axis=1
    )
    product = builder.node("MatMul", [activation, restored], 1)
    product.name = linear.name
    # ONNX Runtime would join the product and a plain Add into a Gemm, which runs in float, or at
    # fixed shapes fails to load. It does so for a bias of two axes only if the input has two.
    if any(value.shape and len(value.shape) > 2 for value in (linear.input, linear.output)):
        return builder.op("Add", product.outputs[0], linear.bias[np.newaxis])
    return builder.op("Sub", product.outputs[0], -linear.bias)


def _weight_only(
    builder: Builder,
    linear: Linear,
    source: ir.Value,
    weight: ir.Value,
    scales: np.ndarray,
    form: WeightFormat,
) -> ir.Value:
    """CUDA's fused kernels decline a bias or zero points. The default zero point is ours."""
    depth, width = linear.weight.shape
    sizes = {"K": depth, "N": width, "bits": 8, "block_size": form.block}
    product = builder.node("MatMulNBits", [source, weight, scales.T], 1, RUNTIME_DOMAIN, **sizes)
    product.name, result = linear.name, product.outputs[0]
    return builder.op("Add", result, linear.bias) if linear.bias.any() else result


def cheapen_gelu(graph: ir.Graph) -> None:
    """Use GELU's faster tanh form where the result is only rounded to uint8 anyway.

    The two forms differ by under 0.0005, a small fraction of one rounding step.
    """
    for node in graph:
        if is_op(node, "Gelu") and not node.outputs[0].is_graph_output():
            uses = {reader.op_type for reader in readers(node.outputs[0])}
            if "QuantizeLinear" in uses and uses <= {"QuantizeLinear", "ReduceMax"}:
                node.attributes.add(ir.AttrString("approximate", "tanh"))
