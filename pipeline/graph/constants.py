"""The values that are known before a model runs, which the runtime computes once as it loads."""

import onnx_ir as ir

from pipeline.graph.edit import is_op

_FOLDED = (
    *("Constant", "Cast", "Add", "Sub", "Mul", "Div", "Identity"),
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Concat"),
)


def is_known(value: ir.Value | None) -> bool:
    """Tell whether a value is a constant, or is made from constants as an int8 weight is."""
    if value is None or value.is_graph_input():
        return False
    pending, seen = [value], {value}
    while pending:
        if node := pending.pop().producer():
            sources = {x for x in node.inputs if x is not None} - seen
            if not is_op(node, *_FOLDED) or any(x.is_graph_input() for x in sources):
                return False
            seen |= sources
            pending += sources
    return True
