"""``attention(split(x @ W + b))`` as ONNX Runtime's own Attention, which holds the projection.

It adds the bias as it puts the heads in place, so nothing is added or split apart from that.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph.constants import is_known
from pipeline.graph.edit import (
    RUNTIME_DOMAIN,
    Builder,
    attribute,
    is_op,
    is_runtime_op,
    operand,
    optional_operand,
    produced_by,
    replace,
    sole_reader,
)
from pipeline.graph.operators import has_options
from pipeline.passes.optimize.fusions.parts import is_alike, without_bias
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each


def project_attention(model: ir.Model, probes: Probes) -> Outcome:
    # Backwards, so that each site still has the values that were probed.
    sites = [
        node
        for node in reversed(model.graph)
        if (is_op(node, "Attention") and not has_options(node)) or _takes_lengths(node, probes)
    ]
    return at_each(sites, lambda node: _fuse(node, probes))


def _takes_lengths(node: ir.Node, probes: Probes) -> bool:
    """Tell whether a node is an attention as ``mask_lengths`` writes it."""
    is_given = [value is not None for value in node.inputs]
    return (
        is_runtime_op(node, "MultiHeadAttention")
        and is_given == [True, True, True, False, True]
        and len(probes[0].shape(operand(node, 4))) == len(node.outputs) == 1
    )


def _fuse(node: ir.Node, probes: Probes) -> bool:
    parts, split = [operand(node, i) for i in range(3)], produced_by(node.inputs[0], "Split")
    if not split or [*split.outputs] != parts or attribute(split, "axis") not in (-1, 2):
        return False
    product, bias = without_bias(operand(split, 0), probes)
    matmul = produced_by(product, "MatMul")
    if not (matmul and is_known(weight := operand(matmul, 1)) and sole_reader(product)):
        return False
    if not all(sole_reader(part) and is_alike(part, parts[0], probes) for part in parts):
        raise Decline("the queries, keys or values are read elsewhere too, or differ in width")
    options: dict[str, Any] = {name: item.value for name, item in node.attributes.items()}
    if node.domain:
        masks: list[Any] = [node.inputs[4]]
    else:
        options = {"num_heads": options["q_num_heads"], "scale": options["scale"]}
        masks = [None, None, mask] if (mask := optional_operand(node, 3)) else []
        if mask and (
            len(probes[0].shape(mask)) != 4 or not produced_by(mask, "Max", "Sum", "Expand")
        ):
            raise Decline("its mask is not a number for each query and key")
    offsets = bias or np.zeros(probes[0].shape(weight)[1], np.float32)
    inputs = [matmul.inputs[0], weight, offsets, *masks]
    fused = Builder(node).node("Attention", inputs, 1, RUNTIME_DOMAIN, **options)
    fused.name, matmul.name = matmul.name, None
    replace(node.outputs[0], fused.outputs[0])
    return True
