"""``gelu(x + b)`` as BiasGelu, or as FastGelu where it is the tanh form."""

import onnx_ir as ir

from pipeline.graph.edit import RUNTIME_DOMAIN, Builder, attribute, is_op, operand, replace
from pipeline.passes.optimize.fusions.parts import without_bias
from pipeline.passes.optimize.rewrite import Outcome, Probes, at_each


def bias_gelu(model: ir.Model, probes: Probes) -> Outcome:
    def fuse(gelu: ir.Node) -> bool:
        source, bias = without_bias(operand(gelu, 0), probes)
        if bias is None:
            return False
        kind = "FastGelu" if attribute(gelu, "approximate") == "tanh" else "BiasGelu"
        replace(gelu.outputs[0], Builder(gelu).op(kind, source, bias, domain=RUNTIME_DOMAIN))
        return True

    # Backwards, so that each site still has the values that were probed.
    return at_each((node for node in reversed(model.graph) if is_op(node, "Gelu")), fuse)
