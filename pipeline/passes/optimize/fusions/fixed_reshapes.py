"""Give each Reshape a constant shape, with 0 for an axis that it keeps and -1 for one more.

Otherwise the CPU puts the shape together on every run. Under the channels-last layout, ONNX
Runtime even does that on the GPU, waits for the result, and so cannot capture the run.
"""

import onnx_ir as ir

from pipeline.graph.edit import Builder, constant, ints, is_op, operand, produced_by
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each


def fixed_reshapes(model: ir.Model, probes: Probes) -> Outcome:
    reshapes = (node for node in model.graph if is_op(node, "Reshape"))
    return at_each(reshapes, lambda node: _rewrite(node, probes))


def _rewrite(reshape: ir.Node, probes: Probes) -> bool:
    if not (parts := produced_by(reshape.inputs[1], "Concat")):
        return False
    sizes: list[int] = []
    for part in filter(None, parts.inputs):
        if (known := constant(part)) is None:
            axes = range(len(sizes), len(sizes) + probes[0].shape(part)[0])
            sizes += [0 if _is_kept(reshape, axis, probes) else -1 for axis in axes]
        elif known.all():
            sizes += known.tolist()
        else:
            raise Decline("its shape holds a zero")
    is_ever_empty = any(0 in probe.shape(reshape.outputs[0]) for probe in probes)
    if sizes.count(-1) > (not is_ever_empty):
        raise Decline("several of its axes change")
    reshape.attributes.pop("allowzero", None)
    reshape.replace_input_with(1, Builder(reshape).constant(ints(*sizes)))
    return True


def _is_kept(reshape: ir.Node, axis: int, probes: Probes) -> bool:
    """Tell whether an axis is as long as the input's. One that never varied may be so by chance."""
    before, after = (
        [probe.shape(value)[axis : axis + 1] for probe in probes]
        for value in (operand(reshape, 0), reshape.outputs[0])
    )
    return before == after and len(set(after)) > 1
