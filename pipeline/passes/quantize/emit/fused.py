"""ONNX Runtime's own operators, where they are faster than what it makes of the standard form."""

from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    RUNTIME_DOMAIN,
    Builder,
    constant,
    is_op,
    readers,
    sole_reader,
    with_constant,
)
from pipeline.passes.quantize.config import BLOCK_OPSET
from pipeline.passes.quantize.emit import pairs, storage
from pipeline.passes.quantize.emit.attention import speed_up_attention
from pipeline.passes.quantize.emit.base import Emitter, Operands
from pipeline.passes.quantize.emit.gating import respell_gates, speed_up_gating
from pipeline.passes.quantize.emit.groups import merge_narrow_groups
from pipeline.passes.quantize.emit.projected_attention import join_projections
from pipeline.passes.quantize.emit.weight_only import build_in_blocks
from pipeline.passes.quantize.plan import LinearPlan, Plan, quantized
from pipeline.targets.kernels import ROUNDS_BLOCKS

# MatMulNBits then rounds each block of its input itself.
_IN_INT8 = 4


class FusedEmitter(Emitter):
    @property
    def opset(self) -> int:
        return BLOCK_OPSET

    def respell(self, model: ir.Model) -> bool:
        return not self.config.old_opset and respell_gates(model)

    def _write_region(self, plan: Plan) -> None:
        super()._write_region(plan)
        speed_up_gating(plan.model)
        merge_narrow_groups(x.layer.node for x in quantized(plan.convolutions))
        pairs.shield_shuffles(plan.model.graph)

    def write_linears(self, plan: Plan) -> None:
        super().write_linears(plan)
        if any(linear.weights.block_size for linear in quantized(plan.linears)):
            plan.model.metadata_props[ROUNDS_BLOCKS] = "true"
        if quantized(plan.linears):
            cheapen_gelu(plan.model.graph)
            keep_norms_apart(plan.model.graph)
            speed_up_attention(plan.model.graph)
            join_projections(plan.model)

    def _build_matmul(self, builder: Builder, plan: LinearPlan, operands: Operands) -> ir.Value:
        """Build one kernel that multiplies, scales and adds the bias."""
        (source, weight, scales, bias, _), spec = operands, plan.weights
        if spec.block_size:
            own_bias = bias if bias.any() else None
            return build_in_blocks(builder, plan, operands, own_bias, accuracy_level=_IN_INT8)
        if plan.input.spec and plan.input.spec.dynamic:
            levels, scale, zero_point = _quantize_per_token(builder, source, plan)
        else:
            levels, scale, zero_point = pairs.build_quantize(builder, source, plan.input)
        # It applies per-row scales after the bias, so there the bias needs its own Add.
        takes_bias = constant(scale) is not None
        zero_points = None if spec.signed else storage.zero_points(scales, spec)
        inputs = [levels, weight, scale, storage.stored_scales(scales, spec), zero_point]
        if takes_bias or not spec.signed:
            inputs += [zero_points, bias] if takes_bias else [zero_points]
        matmul = builder.node("MatMulIntegerToFloat", inputs, 1, domain=RUNTIME_DOMAIN)
        matmul.name, result = plan.layer.name, matmul.outputs[0]
        return result if takes_bias or not bias.any() else builder.op("Add", result, bias)


def _quantize_per_token(
    builder: Builder, source: ir.Value, plan: LinearPlan
) -> tuple[ir.Value, ir.Value, ir.Value]:
    op, input, width = builder.op, plan.input, plan.layer.width
    assert input.spec is not None
    scale = pairs.build_row_scales(builder, source, plan)
    zero_point = builder.constant(np.array(input.zero_point, input.spec.dtype))
    # One node that gives the zero point in the scales' shape: every scale rounds to nothing.
    zero_points = op("QuantizeLinear", scale, np.finfo(np.float32).max, zero_point)
    # One block per row divides and rounds in a single pass over the tensor.
    is_vector = plan.layer.input.shape is not None and len(plan.layer.input.shape) == 1
    blocks: dict[str, Any] = {} if is_vector else {"axis": -1, "block_size": width}
    levels = op("QuantizeLinear", source, scale, zero_points, **blocks)
    return levels, scale, zero_point


def cheapen_gelu(graph: ir.Graph) -> None:
    """Use GELU's faster tanh form where the result is only rounded to uint8 anyway.

    The two forms differ by under 0.0005, a small fraction of one level.
    """
    for node in graph:
        if is_op(node, "Gelu") and not node.outputs[0].is_graph_output():
            uses = {reader.op_type for reader in readers(node.outputs[0])}
            if uses - {"ReduceMax"} in ({"QuantizeLinear"}, {"MatMulNBits"}):
                node.attributes.add(ir.AttrString("approximate", "tanh"))


def keep_norms_apart(graph: ir.Graph) -> None:
    """Write a residual Add as a Sum, to keep it apart from its normalization.

    The runtime joins an Add of three axes and its normalization, into a kernel that takes four
    times as long as the two. It leaves a Sum alone.
    """
    for node in graph:
        is_residual = is_op(node, "Add") and not with_constant(node)
        has_three_axes = is_residual and len(node.outputs[0].shape or ()) == 3
        if has_three_axes and sole_reader(node.outputs[0], "LayerNormalization"):
            node.op_type = "Sum"
