"""What a graph takes, and on which axis each input has its samples."""

import re
from collections.abc import Sequence

import onnx_ir as ir

from pipeline.graph.edit import attribute, is_op
from pipeline.graph.files import input_spec
from pipeline_runtime.batching import jagged_pairs
from pipeline_runtime.signature import TensorSpec

_BATCH = re.compile(r"batch|^(n|b|bs)$", re.IGNORECASE)
# A recurrent layer's sequence and its two initial states.
_TIME_MAJOR_OPERANDS = (0, 5, 6)
# Each with the operand whose leading axes it keeps.
_SAME_LEADING_AXES = {("Gather", 1)} | {
    (name, 0)
    for name in ("MatMul", "Add", "Sub", "Mul", "Div", "Relu", "Tanh", "Cast", "Slice", "Split")
}


def input_specs(graph: ir.Graph) -> tuple[TensorSpec, ...]:
    """Describe the graph's inputs. Those that have a default come last."""
    values = sorted(graph.inputs, key=ir.Value.is_initializer)
    specs = [input_spec(value) for value in values]
    jagged = {name for pair in jagged_pairs([s.name for s in specs]).items() for name in pair}
    shapes = [spec.shape for spec in specs if spec.shape and spec.name not in jagged]
    batch = _batch(shapes) if shapes else 1
    return tuple(
        spec
        if spec.name in jagged or not spec.shape
        else spec.model_copy(update={"batch_axis": _batch_axis(spec.shape, value, batch)})
        for spec, value in zip(specs, values, strict=True)
    )


def _batch(shapes: Sequence[tuple[int | str, ...]]) -> int | str:
    """Return the batch axis's name or size. Without a telling name, it leads the first matrix."""
    named = [axis for shape in shapes for axis in shape if "batch" in str(axis).lower()]
    named += [shape[0] for shape in shapes if _BATCH.search(str(shape[0]))]
    main = next((shape for shape in shapes if len(shape) > 1), shapes[0])
    # Time-major. A point cloud's [B, N, 3] has its batch in the list already.
    named += [main[1]] if len(main) == 3 and main[0] != 1 and _BATCH.search(str(main[1])) else []
    # A lone vector of fixed length is one sample, such as a second of sound.
    return next(iter(named), 1 if len(main) == 1 and type(main[0]) is int else main[0])


def _batch_axis(shape: tuple[int | str, ...], value: ir.Value, batch: int | str) -> int | None:
    if isinstance(batch, str) and batch != "any" and batch in shape[1:] and batch != shape[0]:
        return shape.index(batch)
    if len(shape) == (
        3 if value.dtype and value.dtype.is_floating_point() else 2
    ) and _is_time_major(value):
        return 1
    if shape[0] in (1, batch) or isinstance(shape[0], str):
        return 0
    # Such as the states of several layers.
    return 1 if len(shape) > 2 and (shape[1] in (1, batch) or isinstance(shape[1], str)) else None


def _is_time_major(value: ir.Value) -> bool:
    """Tell whether an input reaches a recurrent layer with no Transpose on the way."""
    pending, seen = [value], set()
    while pending:
        for node, index in pending.pop().uses():
            is_recurrent = is_op(node, "LSTM", "GRU", "RNN") and not attribute(node, "layout", 0)
            if is_recurrent and index in _TIME_MAJOR_OPERANDS:
                return True
            if (node.op_type, index) in _SAME_LEADING_AXES and node not in seen:
                seen.add(node)
                pending += node.outputs
    return False
