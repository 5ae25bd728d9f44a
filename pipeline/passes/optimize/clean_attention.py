"""Remove what an exported attention block does for nothing.

``softmax(s + 0) = softmax(s)``: a mask that is constant zero, however it is built, can go.
``where(isnan(p), 0, p) = p`` for ``p = softmax(s)`` unless a whole row of ``s`` is minus infinity.
"""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import attribute, constant, is_op, operand, produced_by, replace, scalar
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each

_SAME_ELEMENTS = (
    *("Expand", "Reshape", "Unsqueeze", "Squeeze", "Transpose", "Slice", "Identity"),
    *("Flatten", "Gather", "GatherND"),
)


def clean_attention(model: ir.Model, probes: Probes) -> Outcome:
    def clean(softmax: ir.Node) -> bool:
        dropped_mask = _drop_zero_mask(softmax, probes)
        return _drop_nan_guard(softmax) or dropped_mask

    return at_each((node for node in model.graph if is_op(node, "Softmax")), clean)


def _drop_zero_mask(softmax: ir.Node, probes: Probes) -> bool:
    if add := produced_by(softmax.inputs[0], "Add"):
        for index in (0, 1):
            scores, mask = operand(add, index), operand(add, 1 - index)
            same_shape = all(p.shape(scores) == p.shape(add.outputs[0]) for p in probes)
            if same_shape and possible_values(mask) == {0}:
                softmax.replace_input_with(0, scores)
                return True
    return False


def _drop_nan_guard(softmax: ir.Node) -> bool:
    weights = softmax.outputs[0]
    for where in weights.consumers():
        test = produced_by(where.inputs[0], "IsNaN") if is_op(where, "Where") else None
        if test and test.inputs[0] is where.inputs[2] is weights and scalar(where.inputs[1]) == 0:
            if not _is_finite(operand(softmax, 0)):
                raise Decline("the mask may hide a whole row, so its NaN guard is needed")
            replace(where.outputs[0], weights)
            return True
    return False


def _is_finite(scores: ir.Value) -> bool:
    if node := produced_by(scores, "Add", "Mul", "Div"):
        return all(_is_finite(operand(node, index)) for index in (0, 1))
    if produced_by(scores, "MatMul"):
        return True
    values = possible_values(scores)
    return values is not None and bool(np.isfinite(list(values)).all())


def possible_values(value: ir.Value) -> set[float] | None:
    """Return every number that the value can hold, where that is known before it runs."""
    if (array := constant(value)) is not None:
        return set(np.unique(array).tolist())
    if node := produced_by(value, *_SAME_ELEMENTS):
        return possible_values(operand(node, 0))
    if node := produced_by(value, "Where"):
        condition = possible_values(operand(node, 0)) or {True, False}
        branches = [possible_values(operand(node, 1 if taken else 2)) for taken in condition]
        return None if None in branches else set().union(*filter(None, branches))
    if (node := produced_by(value, "Cast", "And")) or (node := _picks_nearest(value)):
        operands = node.inputs if is_op(node, "And") else node.inputs[:1]
        # Every type has a 1.
        return {1} if all(x and possible_values(x) == {1} for x in operands) else None
    if (node := produced_by(value, "GreaterOrEqual")) and scalar(node.inputs[1]) == 0:
        return {1} if _counts_up(operand(node, 0)) else None
    return None


def _picks_nearest(value: ir.Value) -> ir.Node | None:
    if not (node := produced_by(value, "Resize")):
        return None
    extrapolates = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return node if attribute(node, "mode", "nearest") == "nearest" and not extrapolates else None


def _counts_up(value: ir.Value) -> bool:
    """Tell whether a value counts up from zero, as the positions of a transformers mask do."""
    while node := produced_by(value, *_SAME_ELEMENTS):
        value = operand(node, 0)
    node = produced_by(value, "Range")
    return node is not None and (scalar(node.inputs[0]), scalar(node.inputs[2])) == (0, 1)
