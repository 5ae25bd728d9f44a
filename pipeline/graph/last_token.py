"""The places at which a language model keeps only its last token, or its last few."""

import onnx_ir as ir

from pipeline.graph.edit import attribute, is_op, nodes_behind, scalar
from pipeline_runtime.generation.rules import LOGITS_TO_KEEP


def takes_last_token(node: ir.Node) -> bool:
    """Know the forms of the export, of ``read_rows`` and of ``more_logits``."""
    if is_op(node, "Slice"):
        return [scalar(x) for x in node.inputs[1::2]] == [-1, 1]
    if not is_op(node, "Gather") or attribute(node, "axis") != -2:
        return False
    makers = nodes_behind(node.inputs[1:], lambda maker: not is_op(maker, "Shape"))
    is_asked = any(x and x.name == LOGITS_TO_KEEP for maker in makers for x in maker.inputs)
    return is_asked or scalar(node.inputs[1]) == -1
