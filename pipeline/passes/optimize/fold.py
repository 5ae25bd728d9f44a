"""Constant folding, and removal of identities, duplicates and dead nodes."""

import onnx_ir as ir
from onnxscript import optimizer

from pipeline.passes.optimize.rewrite import Outcome, Probes


def fold(model: ir.Model, probes: Probes) -> Outcome:
    """``applied`` counts the nodes that went away."""
    before = set(model.graph)
    optimizer.optimize_ir(model)
    return Outcome(applied=len(before - set(model.graph)))
