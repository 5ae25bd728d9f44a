"""Constant folding, and removal of identities, duplicates and dead nodes."""

import onnx_ir as ir
from onnxscript import optimizer

from pipeline.graph.edit import Builder, attribute, constant, is_op, replace
from pipeline.passes.optimize.rewrite import Outcome, Probes


def fold(model: ir.Model, probes: Probes) -> Outcome:
    """``applied`` counts the nodes that went away."""
    before = set(model.graph)
    for node in list(model.graph):
        # The library leaves large constants alone, but the quantizer must see through these.
        if is_op(node, "Transpose") and (weight := constant(node.inputs[0])) is not None:
            transposed = weight.transpose(attribute(node, "perm"))
            replace(node.outputs[0], Builder(node).constant(transposed, "transposed"))
    optimizer.optimize_ir(model)
    return Outcome(applied=len(before - set(model.graph)))
