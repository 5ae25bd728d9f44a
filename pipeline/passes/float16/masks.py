"""Bring the constants that mask a softmax within float16's range.

``softmax(s + m)`` is the same for any ``m`` far enough below the scores, so -3.4e38 can become
-10,000. Left as it is, it would keep every attention in float32.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from pipeline.data.batches import Data
from pipeline.graph.edit import attribute, constant, is_op, is_runtime_op, nodes_behind
from pipeline.graph.probe import open_session, relative_error
from pipeline.passes.float16.operators import branch_nodes, is_matmul_like
from pipeline.passes.float16.ranges import LARGEST, model_inputs

_MASKED = np.float32(-1e4)
_CHECKED_SAMPLES = 16
_TOLERANCE = 1e-4


def with_small_masks(model: ir.Model, data: Data) -> tuple[ir.Model, int]:
    """Shrink the mask constants unless outputs change. Return the model and how many shrank."""
    changed = model.clone()
    count = sum(_shrink(node) for node in _mask_nodes(changed.graph))
    if not count:
        return model, 0
    samples = list(model_inputs(model, data.head(_CHECKED_SAMPLES)))
    before, after = ([*map(open_session(m, [], False).run, samples)] for m in (model, changed))
    is_same = max(map(relative_error, before, after)) <= _TOLERANCE
    return (changed, count) if is_same else (model, 0)


def _mask_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    attentions = [node for node in graph if is_op(node, "Attention")]
    attentions += [inner for node in graph for inner in branch_nodes(node)]
    ends = [node.inputs[0] for node in graph if is_op(node, "Softmax")]
    ends += [mask for node in attentions for mask in node.inputs[3:4]]
    ends += [mask for n in graph if is_runtime_op(n, "Attention") for mask in n.inputs[5:6]]
    behind = nodes_behind(ends, lambda node: not is_matmul_like(node) and not is_op(node, "Shape"))
    return (node for node in list(graph) if node in behind or node in attentions)


def _shrink(node: ir.Node) -> int:
    assert node.graph is not None
    if is_op(node, "ConstantOfShape") and (fill := attribute(node, "value")) is not None:
        if is_mask := _is_mask(fill.numpy()):
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(np.array([_MASKED])))
        return is_mask
    count = 0
    for index, value in enumerate(node.inputs):
        if value is not None and (array := constant(value)) is not None and _is_mask(array):
            # Other nodes may read the constant as a number, so this one gets its own.
            name = f"{value.name}_for_{node.name}_{index}"
            tensor = ir.tensor(np.asarray(np.where(array < -LARGEST, _MASKED, array)), name=name)
            small = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
            node.graph.register_initializer(small)
            node.replace_input_with(index, small)
            count += 1
    return count


def _is_mask(array: np.ndarray) -> bool:
    return array.dtype == np.float32 and bool((array < -LARGEST).any())
