"""SiLU and HardSwish in integers.

Both are ``x · gate(x)``, with a gate from 0 to 1. Once the gate is rounded too, multiplying is an
integer Mul and a sigmoid is a lookup. ``clip(ax + b, 0, 1)`` is ``x + b / a`` rounded to the range
from 0 to ``1 / a``: an integer Add, whose saturation does the clipping.
"""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    RUNTIME_DOMAIN,
    Builder,
    attribute,
    is_op,
    operand,
    produced_by,
    replace,
    sole_reader,
)
from pipeline.targets.kernels import PER_TENSOR

_SCALE, _ZERO = np.float32(PER_TENSOR.scale(0, 1)), np.uint8(0)


def respell_gates(model: ir.Model) -> bool:
    """Fuse each spelled-out HardSwish, and return whether there was one.

    Before opset 14, HardSwish is exported as an Add, a Clip, a Mul and a Div.
    """
    from onnxscript.rewriter.rules.common import fuse_hardswish_rules

    has_clip = any(is_op(node, "Clip") for node in model.graph)
    return has_clip and bool(fuse_hardswish_rules().apply_to_model(model))


def speed_up_gating(model: ir.Model) -> None:
    """Compute gates in integers, once the convolutions are written with uint8 activations."""
    for node in list(model.graph):
        if (result := _gated(node)) is None:
            continue
        builder, source = Builder(node), operand(node, 0)
        if sole_reader(result, "QuantizeLinear") and (gate := _integer_gate(builder, node)):
            replace(result, builder.op("Mul", source, gate))
        elif is_op(node, "Sigmoid"):
            # ONNX Runtime does this itself, but misses a SiLU that follows a DequantizeLinear.
            replace(result, builder.op("QuickGelu", source, domain=RUNTIME_DOMAIN, alpha=1.0))
            model.opset_imports[RUNTIME_DOMAIN] = 1


def _gated(node: ir.Node) -> ir.Value | None:
    """Return ``x · gate(x)``, if the node holds the gate and x comes from an integer tensor."""
    if not is_op(node, "Sigmoid", "HardSigmoid", "HardSwish"):
        return None
    if not produced_by(node.inputs[0], "DequantizeLinear"):
        return None
    if is_op(node, "HardSwish"):
        return node.outputs[0]
    mul = sole_reader(node.outputs[0], "Mul")
    return mul.outputs[0] if mul and node.inputs[0] in mul.inputs else None


def _integer_gate(builder: Builder, node: ir.Node) -> ir.Value | None:
    op, source = builder.op, operand(node, 0)
    if is_op(node, "Sigmoid"):
        levels = op("QuantizeLinear", op("Sigmoid", source), _SCALE, _ZERO)
    else:
        alpha = 1 / 6 if is_op(node, "HardSwish") else attribute(node, "alpha", 0.2)
        beta = attribute(node, "beta", 0.5)
        if alpha <= 0 or beta <= 0:
            return None
        offset = op("DequantizeLinear", np.uint8(1), np.float32(beta / alpha), _ZERO)
        levels = op("QuantizeLinear", op("Add", source, offset), np.float32(_SCALE / alpha), _ZERO)
    return op("DequantizeLinear", levels, _SCALE, _ZERO)
