"""Long attention without a mask as MultiHeadAttention, which the CPU runs as FlashAttention.

The standard operator writes out every score, and those of many hundred tokens outgrow the cache.
"""

import onnx_ir as ir

from pipeline.graph.edit import RUNTIME_DOMAIN, Builder, attribute, is_op, operand, replace
from pipeline.graph.operators import has_options

_FEWEST_TOKENS = 512


def speed_up_attention(graph: ir.Graph) -> None:
    for node in [node for node in graph if is_op(node, "Attention")]:
        if len(node.inputs) == 3 and not has_options(node) and _is_long(operand(node, 1)):
            options = {
                "num_heads": attribute(node, "q_num_heads"),
                "scale": attribute(node, "scale"),
            }
            flash = Builder(node).op(
                "MultiHeadAttention", *node.inputs, domain=RUNTIME_DOMAIN, **options
            )
            replace(node.outputs[0], flash)


def _is_long(value: ir.Value) -> bool:
    """Tell whether there are many tokens, by the nearest earlier value whose shape is known.

    A wrong guess costs only time.
    """
    while value.shape is None and (node := value.producer()) and node.inputs:
        value = operand(node, 0)
    shape = [*(value.shape or ())]
    return len(shape) == 3 and isinstance(tokens := shape[1], int) and tokens >= _FEWEST_TOKENS
