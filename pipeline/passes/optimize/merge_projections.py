"""One MatMul for all the projections of an input, such as Q, K and V.

``x @ [W₁ | W₂ | W₃] = [x @ W₁ | x @ W₂ | x @ W₃]``
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, operand
from pipeline.graph.linear import Linear, build_linear, find_linears
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each


def merge_projections(model: ir.Model, probes: Probes) -> Outcome:
    by_input = defaultdict(list)
    for linear in find_linears(model.graph):
        by_input[linear.input].append(linear)
    return at_each((group for group in by_input.values() if len(group) > 1), _merge)


def _merge(group: list[Linear]) -> None:
    if any(len(v.uses()) > 1 for x in group for v in (operand(x.node, 1), x.weight_source)):
        raise Decline("a weight is shared with another layer, and merging would copy it")
    parent = group[0].name.rpartition(".")[0] + "."
    name = "+".join([group[0].name, *(linear.name.removeprefix(parent) for linear in group[1:])])
    weight = np.concatenate([linear.weight for linear in group], axis=1)
    bias = np.concatenate([linear.bias for linear in group])
    builder = Builder(group[0].node)
    merged = build_linear(builder, group[0].input, weight, bias, name)
    parts = builder.split(merged, [len(linear.bias) for linear in group])
    for linear, part in zip(group, parts, strict=True):
        linear.replace(part)
