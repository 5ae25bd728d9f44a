"""Giving attention the forms that the runtime's fastest kernels take.

On the CPU, long attention without a mask becomes MultiHeadAttention, which runs as FlashAttention.
The standard operator writes out every score, and those of many hundred tokens outgrow the cache.

CUDA's fused kernel takes masked attention only over a multiple of eight keys. A key that the mask
hides changes nothing, so as many as are missing are repeated and hidden.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, attribute, ints, is_op, operand, replace
from pipeline.graph.operators import has_options
from pipeline.passes.quantize.emit.base import RUNTIME_DOMAIN

_FEWEST_TOKENS = 512
_MULTIPLE = np.int64(8)
# Lower than fuse_attention's masks, so that a row which they hide whole keeps to its own keys.
_HIDDEN = np.float32(-1e35)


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


def align_keys(graph: ir.Graph) -> None:
    attentions = (node for node in graph if is_op(node, "Attention") and not has_options(node))
    masked = [node for node in attentions if len(node.inputs) == 4]

    @cache
    def padded(mask: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return the padded mask, and the index of the key that stands at each of its places."""
        op = Builder(next(node for node in masked if node.inputs[3] is mask)).op
        count = op("Shape", mask, start=-1)
        pads = op("Concat", ints(0), op("Mod", op("Neg", count), _MULTIPLE), axis=0)
        places = op("Range", np.int64(0), op("Squeeze", count), np.int64(1))
        return op("Pad", mask, pads, _HIDDEN, ints(-1)), op("Pad", places, pads)

    for node in [node for node in masked if operand(node, 3).dtype != ir.DataType.BOOL]:
        mask, places = padded(operand(node, 3))
        node.replace_input_with(3, mask)
        for index in (1, 2):
            longer = Builder(node).op("Gather", node.inputs[index], places, axis=-2)
            node.replace_input_with(index, longer)
