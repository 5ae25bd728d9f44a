"""Writing a quantized layer into the graph."""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, constant, optional_operand, replace, sole_reader
from pipeline.graph.linear import Linear
from pipeline.passes.quantize.activations import Quantized
from pipeline.passes.quantize.weights import Int8Weight

RUNTIME_DOMAIN = "com.microsoft"


def write_fused(linear: Linear, source: Quantized, weight: Int8Weight, bias: np.ndarray) -> None:
    """ONNX Runtime's own integer product, which scales and adds the bias as it writes."""
    builder = Builder(linear.node)
    # The kernel applies per-row scales after the bias, so there the bias needs its own Add.
    takes_bias = constant(source.scale) is not None

    def product(columns: slice, name: str) -> ir.Value:
        inputs = [
            source.values,
            builder.constant(weight.values[:, columns], f"{name}.weight"),
            source.scale,
            weight.scales[columns],
            source.zero_point,
            *([None, bias[columns]] if takes_bias else []),
        ]
        node = builder.node("MatMulIntegerToFloat", inputs, 1, domain=RUNTIME_DOMAIN)
        node.name = name
        return node.outputs[0] if takes_bias else builder.op("Add", node.outputs[0], bias[columns])

    import os

    split = sole_reader(linear.output, "Split")
    if split and os.environ.get("UNSPLIT"):
        start = 0
        for i, (w, out) in enumerate(zip(constant(optional_operand(split, 1)), split.outputs)):
            replace(out, product(slice(start, start + w), f"{linear.name}.{i}"))
            start += w
        return
    replace(linear.output, product(slice(None), linear.name))


def write_qdq(linear: Linear, source: Quantized, weight: Int8Weight, bias: np.ndarray) -> None:
    """Standard operators only, which a runtime fuses into its integer product."""
    builder = Builder(linear.node)
    activation = builder.op("DequantizeLinear", source.values, source.scale, source.zero_point)
    stored = builder.constant(weight.values, f"{linear.name}.weight")
    zero_points = np.zeros(len(bias), np.int8)
    restored = builder.op("DequantizeLinear", stored, weight.scales, zero_points, axis=1)
    product = builder.node("MatMul", [activation, restored], 1)
    product.name = linear.name
    replace(linear.output, builder.op("Add", product.outputs[0], bias))
