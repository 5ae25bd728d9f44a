"""A constant scale after a linear layer, such as LayerScale, goes into its weights.

``(x @ W + b) · s = x @ (W · s) + b · s``

Besides saving the Mul, it shows the quantizer which output channels matter.
"""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, operand, replace, sole_reader, with_constant
from pipeline.graph.linear import Linear, build_linear, find_linears
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each


def layer_scale(model: ir.Model, probes: Probes) -> Outcome:
    return at_each(find_linears(model.graph), _fold)


def _fold(linear: Linear) -> bool:
    mul = sole_reader(linear.output, "Mul")
    if not mul or not (pair := with_constant(mul)) or pair[1].shape != linear.bias.shape:
        return False
    if any(len(value.uses()) > 1 for value in (operand(linear.node, 1), linear.weight_source)):
        raise Decline("the weight is shared with another layer, and scaling would copy it")
    if not np.isfinite(scale := pair[1]).all():
        raise Decline("the scale is not finite")
    weight, bias = linear.weight * scale, linear.bias * scale
    scaled = build_linear(Builder(linear.node), linear.input, weight, bias, linear.name)
    linear.replace(scaled)
    replace(mul.outputs[0], scaled)
    return True
