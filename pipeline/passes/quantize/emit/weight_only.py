"""MatMulNBits: integer weights with a scale for each block, and inputs that come in float."""

from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import RUNTIME_DOMAIN, Builder
from pipeline.passes.quantize.emit.base import Emitter, Operands
from pipeline.passes.quantize.plan import LinearPlan


class WeightOnlyEmitter(Emitter):
    def _build_matmul(self, builder: Builder, plan: LinearPlan, operands: Operands) -> ir.Value:
        """Build the product with a separate Add, which a later fusion can take in."""
        result, bias = build_in_blocks(builder, plan, operands), operands.bias
        return builder.op("Add", result, bias) if bias.any() else result


def build_in_blocks(
    builder: Builder,
    plan: LinearPlan,
    operands: Operands,
    bias: np.ndarray | None = None,
    **attributes: Any,
) -> ir.Value:
    """Build a MatMulNBits. It needs no zero points, since its default is the one used here."""
    (source, weight, scales, _, tie), spec = operands, plan.weights
    tie.scales = tie.scales or builder.constant(scales[0].T, f"{plan.layer.name}.scales")
    sizes = {"K": plan.layer.width, "N": scales.shape[-1], "block_size": spec.block_size}
    inputs = [source, weight, tie.scales, *(() if bias is None else (None, None, bias))]
    matmul = builder.node(
        "MatMulNBits", inputs, 1, RUNTIME_DOMAIN, bits=spec.bits, **sizes, **attributes
    )
    matmul.name = plan.layer.name
    return matmul.outputs[0]
