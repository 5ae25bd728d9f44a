"""``norm(x + b + skip)`` as SkipLayerNormalization, or its simplified form for an RMS norm.

The operator also gives the sum, which a block that normalizes first carries on.
"""

import onnx_ir as ir

from pipeline.graph.constants import is_known
from pipeline.graph.edit import (
    RUNTIME_DOMAIN,
    Builder,
    attribute,
    is_op,
    operand,
    optional_operand,
    produced_by,
    replace,
)
from pipeline.graph.operators import NORMS
from pipeline.passes.optimize.fusions.parts import is_alike, without_bias
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each


def skip_norm(model: ir.Model, probes: Probes) -> Outcome:
    # Backwards, so that each site still has the values that were probed.
    norms = (node for node in reversed(model.graph) if is_op(node, *NORMS))
    return at_each(norms, lambda norm: _fuse(norm, probes))


def _fuse(norm: ir.Node, probes: Probes) -> bool:
    total = operand(norm, 0)
    if not (add := produced_by(total, "Add")):
        return False
    *outer, width = probes[0].shape(total)
    parameters = [x for x in norm.inputs[1:] if x is not None]
    is_plain = len(norm.outputs) == 1 and attribute(norm, "axis", -1) in (-1, len(outer))
    if not is_plain or len(outer) > 2 or not outer:
        raise Decline("it does not normalize the rows of a matrix, or of a batch of them")
    if any(not is_known(x) or probes[0].shape(x) != (width,) for x in parameters):
        raise Decline("its gain is not a constant vector")
    source, skip, bias = _terms(add, probes)
    if is_op(norm, "RMSNormalization"):
        kind, inputs = "SkipSimplifiedLayerNormalization", [norm.inputs[1], bias]
    else:
        kind, inputs = "SkipLayerNormalization", [norm.inputs[1], optional_operand(norm, 2), bias]
    is_carried = len(total.uses()) > 1 or total.is_graph_output()
    fused = Builder(add).node(
        kind,
        [source, skip, *inputs],
        4 if is_carried else 1,
        RUNTIME_DOMAIN,
        epsilon=attribute(norm, "epsilon", 1e-5),
    )
    fused.name, norm.name = norm.name, None
    replace(norm.outputs[0], fused.outputs[0])
    if is_carried:
        fused.outputs[1].name = fused.outputs[2].name = ""
        replace(total, fused.outputs[3])
    return True


def _terms(add: ir.Node, probes: Probes) -> tuple[ir.Value, ir.Value, ir.Value | None]:
    """Return the input, the skip and the bias. Only the skip may be shared by a batch."""
    total, terms = add.outputs[0], [operand(add, 0), operand(add, 1)]
    found = []
    for term, skip in (terms, terms[::-1]):
        shapes = [(probe.shape(skip), probe.shape(total)) for probe in probes]
        is_shared = is_known(skip) and all(len(y) == 3 and x == (1, *y[1:]) for x, y in shapes)
        if is_alike(term, total, probes) and (is_shared or is_alike(skip, total, probes)):
            source, bias = without_bias(term, probes)
            found.append((source, skip, bias))
    if not found:
        raise Decline("the sum's terms differ in their shapes")
    return min(found, key=lambda parts: parts[2] is None)
