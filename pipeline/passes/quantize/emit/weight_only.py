"""MatMulNBits: integer weights with a scale for each block, and inputs that stay in float."""

import onnx_ir as ir

from pipeline.graph.edit import Builder
from pipeline.passes.quantize.emit.base import RUNTIME_DOMAIN, Emitter, Operands
from pipeline.passes.quantize.plan import LinearPlan


class WeightOnlyEmitter(Emitter):
    def _build_matmul(self, builder: Builder, plan: LinearPlan, operands: Operands) -> ir.Value:
        """CUDA's fused kernels decline a bias or zero points. The default zero point is ours."""
        (source, weight, scales, bias), spec = operands, plan.weights
        sizes = {"K": plan.layer.width, "N": len(bias), "bits": spec.bits}
        inputs, block = [source, weight, scales[0].T], spec.block_size
        matmul = builder.node("MatMulNBits", inputs, 1, RUNTIME_DOMAIN, **sizes, block_size=block)
        matmul.name, result = plan.layer.name, matmul.outputs[0]
        return builder.op("Add", result, bias) if bias.any() else result
