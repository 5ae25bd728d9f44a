"""Constant folding, and removal of identities, duplicates and dead nodes.

A batch normalization, a scale or a bias that follows a convolution goes into its parameters. A
weight that is computed from constants, as under weight normalization, is stored at any size.
"""

from math import prod

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass
from onnxscript import optimizer

from pipeline.graph.edit import (
    Builder,
    constant,
    is_op,
    nodes_behind,
    optional_operand,
    replace,
    sole_reader,
    with_constant,
)
from pipeline.graph.files import tidy
from pipeline.graph.probe import Probe
from pipeline.passes.optimize.rewrite import Outcome, Probes

_ARITHMETIC = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "MatMul", "BatchNormalization"),
    *("ReduceMean", "ReduceSum", "ReduceL2", "Abs", "Clip"),
)
_MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Identity")


def fold(model: ir.Model, probes: Probes) -> Outcome:
    """Fold the model's constants. ``applied`` counts the nodes that went away."""
    before = set(model.graph)
    # The optimizer folds a batch normalization only if its numbers are initializers.
    LiftConstantsToInitializersPass(size_limit=0)(model)
    if nodes := _computing_weights(model.graph, probes[0]):
        optimizer.fold_constants_ir(model, should_fold=nodes.__contains__, output_size_limit=2**31)
    optimizer.optimize_ir(model)
    for conv in [node for node in model.graph if is_op(node, "Conv")]:
        while _absorb(conv):
            pass
    tidy(model)
    return Outcome(applied=len(before - set(model.graph)))


def _computing_weights(graph: ir.Graph, probe: Probe) -> set[ir.Node]:
    """Return the nodes that compute a weight from constants.

    Left out are those that only rearrange a weight, which may be shared, and those that enlarge
    one.
    """
    known = {value for value in graph.initializers.values() if not value.is_graph_input()}
    for node in graph:
        if is_op(node, *_ARITHMETIC, *_MOVES) and known.issuperset(filter(None, node.inputs)):
            known.update(node.outputs)
    found: set[ir.Node] = set()
    for weight in (n.inputs[1] for n in graph if is_op(n, "MatMul", "Gemm", "Conv")):
        nodes = nodes_behind([weight], lambda node: True) if weight in known else set()
        if weight is not None and any(is_op(node, *_ARITHMETIC) for node in nodes):
            stored = [constant(value) for node in nodes for value in node.inputs]
            if any(x is not None and x.size >= prod(probe.shape(weight)) for x in stored):
                found |= nodes
    return found


def _absorb(conv: ir.Node) -> bool:
    """Fold the Mul or Add after a convolution into it, and return whether there was one.

    ``s · conv(x, W, b) + t = conv(x, s W, s b + t)``, as a frozen batch norm is written.
    """
    weight, node = constant(conv.inputs[1]), sole_reader(conv.outputs[0], "Mul", "Add")
    pair, own = with_constant(node) if node else None, optional_operand(conv, 2)
    if node is None or pair is None or weight is None or (own and constant(own) is None):
        return False
    per_channel = (len(weight), *[1] * (weight.ndim - 2))
    # In float16, the new parameters would be rounded too coarsely.
    is_exact = weight.itemsize > 2 or (is_op(node, "Add") and not own)
    if pair[1].shape not in (per_channel, (1, *per_channel)) or not is_exact:
        return False
    builder, numbers = Builder(conv), pair[1].reshape(-1)
    bias = np.asarray(constant(own)) if own else np.zeros_like(numbers)
    if is_op(node, "Mul"):
        scaled = weight * numbers.reshape(*per_channel, 1)
        conv.replace_input_with(1, builder.constant(scaled, f"{conv.name}.weight"))
    bias = bias * numbers if is_op(node, "Mul") else bias + numbers
    conv.resize_inputs(3)
    conv.replace_input_with(2, builder.constant(bias, "bias"))
    replace(node.outputs[0], conv.outputs[0])
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    return True
