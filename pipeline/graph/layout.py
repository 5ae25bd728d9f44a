"""Following elements through operators that only move them.

Exporters spell one rearrangement in many ways. Rather than match each spelling, push the
elements' indices through the operators and compare where they land.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import attribute, constant, is_op, operand, optional_operand, sole_reader
from pipeline.graph.probe import Probe

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")


def only_moves(node: ir.Node | None) -> bool:
    if node is not None and is_op(node, "Gather", "Slice"):
        return all(constant(value) is not None for value in node.inputs[1:] if value is not None)
    return is_op(node, *_RESHAPES, "Transpose", "Split")


def indices(value: ir.Value, probe: Probe) -> np.ndarray:
    shape = probe.shape(value)
    return np.arange(np.prod(shape, dtype=np.int64)).reshape(shape)


def moved(array: np.ndarray, path: Sequence[ir.Value], probe: Probe) -> np.ndarray:
    """Return ``array`` after the operators that produce each value of ``path`` in turn."""
    for value in path:
        node = value.producer()
        assert node is not None
        if is_op(node, *_RESHAPES):
            array = array.reshape(probe.shape(value))
        elif is_op(node, "Transpose"):
            array = array.transpose(attribute(node, "perm"))
        elif is_op(node, "Split"):
            axis = attribute(node, "axis", 0)
            ends = np.cumsum([probe.shape(part)[axis] for part in node.outputs])
            array = np.split(array, ends[:-1], axis)[node.outputs.index(value)]
        elif is_op(node, "Gather"):
            array = array.take(np.asarray(constant(node.inputs[1])), attribute(node, "axis", 0))
        elif is_op(node, "Slice"):
            for axis, window in slices(node):
                array = array[(slice(None),) * (axis % array.ndim) + (window,)]
    return array


def slices(node: ir.Node) -> list[tuple[int, slice]]:
    """Return the axes and ranges of a Slice whose arguments are constant."""
    starts, ends, axes, steps = (constant(optional_operand(node, i)) for i in range(1, 5))
    assert starts is not None and ends is not None
    return [
        (
            index if axes is None else int(axes[index]),
            slice(int(starts[index]), int(ends[index]), 1 if steps is None else int(steps[index])),
        )
        for index in range(len(starts))
    ]


def paths_from(value: ir.Value) -> Iterator[list[ir.Value]]:
    """Yield ever longer runs of rearrangements after ``value``, which nothing else reads."""
    path: list[ir.Value] = []
    while (node := sole_reader(value, *_RESHAPES, "Transpose")) and operand(node, 0) is value:
        value = node.outputs[0]
        path = [*path, value]
        yield path
