"""Constant folding, and removal of identities, duplicates and dead nodes.

A batch normalization or a bias that follows a convolution goes into its parameters.
"""

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass
from onnxscript import optimizer

from pipeline.graph.edit import (
    Builder,
    constant,
    is_op,
    optional_operand,
    replace,
    sole_reader,
    with_constant,
)
from pipeline.graph.files import tidy
from pipeline.passes.optimize.rewrite import Outcome, Probes


def fold(model: ir.Model, probes: Probes) -> Outcome:
    """``applied`` counts the nodes that went away."""
    before = set(model.graph)
    # The optimizer folds a batch normalization only if its numbers are initializers.
    LiftConstantsToInitializersPass(size_limit=0)(model)
    optimizer.optimize_ir(model)
    for conv in [node for node in model.graph if is_op(node, "Conv")]:
        _absorb_bias(conv)
    tidy(model)
    return Outcome(applied=len(before - set(model.graph)))


def _absorb_bias(conv: ir.Node) -> None:
    weight, add = constant(conv.inputs[1]), sole_reader(conv.outputs[0], "Add")
    pair = with_constant(add) if add and optional_operand(conv, 2) is None else None
    if add is None or pair is None or weight is None:
        return
    per_channel = (len(weight), *[1] * (weight.ndim - 2))
    if pair[1].shape in (per_channel, (1, *per_channel)):
        conv.resize_inputs(3)
        conv.replace_input_with(2, Builder(conv).constant(pair[1].reshape(-1), "bias"))
        replace(add.outputs[0], conv.outputs[0])
