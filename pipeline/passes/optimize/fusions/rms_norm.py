"""``g · x / sqrt(mean(x²) + ε)`` as RMSNormalization, which can be float16 as a whole."""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    attribute,
    constant,
    is_op,
    operand,
    optional_operand,
    produced_by,
    replace,
    scalar,
    sole_reader,
    with_constant,
)
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each


def rms_norm(model: ir.Model, probes: Probes) -> Outcome:
    # Backwards, so that each site still has the values that were probed.
    means = (node for node in reversed(model.graph) if is_op(node, "ReduceMean"))
    return at_each(means, lambda mean: _fuse(mean, probes))


def _fuse(mean: ir.Node, probes: Probes) -> bool:
    square, nodes = produced_by(mean.inputs[0], "Pow"), [mean]
    for kind in ("Add", "Sqrt", "Reciprocal", "Mul", "Mul"):
        if not (following := sole_reader(nodes[-1].outputs[0], kind)):
            return False
        nodes.append(following)
    _, add, _, _, scaled, gained = nodes
    if not (square and scalar(square.inputs[1]) == 2 and square.inputs[0] in scaled.inputs):
        return False
    source, epsilon, gain = operand(square, 0), with_constant(add), with_constant(gained)
    shape, axes = (
        probes[0].shape(source),
        attribute(mean, "axes", constant(optional_operand(mean, 1))),
    )
    is_by_row = [*np.ravel(axes)] in ([-1], [len(shape) - 1]) and attribute(mean, "keepdims", 1)
    if not (
        is_by_row and epsilon and epsilon[1].size == 1 and gain and gain[1].shape == shape[-1:]
    ):
        raise Decline("it does not normalize each row, with a gain for each channel")
    fused = Builder(gained).op("RMSNormalization", source, gain[1], epsilon=epsilon[1].item())
    replace(gained.outputs[0], fused)
    return True
