"""Narrow groups of an integer convolution as wider ones, with zeros between them.

The kernel takes each group by itself, and as long for a few channels as for a full register.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, attribute, constant, produced_by
from pipeline.targets.costs import LANES

_WIDEST = 3 * LANES


def groups_to_merge(weight: Sequence[int], groups: int) -> int:
    """Return how many groups become one. With odd inputs none do, or the kernel's pairs change."""
    width = weight[0] // groups
    counts = range(-(-LANES // width), _WIDEST // width + 1) if weight[1] % 2 == 0 else ()
    return next((count for count in counts if groups % count == 0), 1)


def merge_narrow_groups(convolutions: Iterable[ir.Node]) -> None:
    """Merge the narrow groups of convolutions that have just got their integer weights."""
    for node in convolutions:
        restore = produced_by(node.inputs[1], "DequantizeLinear")
        levels = constant(restore.inputs[0]) if restore else None
        if not restore or levels is None or levels.dtype != np.int8:
            continue
        groups, (outputs, inputs, *kernel) = attribute(node, "group", 1), levels.shape
        if (count := groups_to_merge(levels.shape, groups)) > 1:
            wide, rows = np.zeros((outputs, count, inputs, *kernel), np.int8), np.arange(outputs)
            wide[rows, rows // (outputs // groups) % count] = levels
            merged = wide.reshape(outputs, -1, *kernel)
            restore.replace_input_with(0, Builder(restore).constant(merged, f"{node.name}.weight"))
            restore.outputs[0].shape = None
            node.attributes.add(ir.AttrInt64("group", groups // count))
