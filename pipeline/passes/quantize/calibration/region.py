"""Observing the tensors between convolutions."""

from functools import partial

import numpy as np
import onnx_ir as ir

from pipeline.data.batches import Data
from pipeline.graph.edit import is_op, readers, sole_reader, with_constant
from pipeline.graph.files import tidy
from pipeline.passes.quantize.calibration import Runs, Tensors
from pipeline.passes.quantize.layers.region import IntegerOp, tensors_of

# Below these inputs, each activation is within 0.003 of zero.
_FLAT_BELOW = {("HardSwish",): -3.0, ("Gelu",): -3.2, ("Mul", "Sigmoid"): -8.0}
_BAND_OPSET = 12


class Reach:
    """Observes the largest magnitude in each channel."""

    def __init__(self) -> None:
        self.largest = np.zeros(1, np.float32)
        self._total, self._runs = np.zeros(1), 0

    def observe(self, tensor: np.ndarray) -> None:
        axes = (0, *range(2, tensor.ndim))
        largest = np.maximum(tensor.max(axes), -tensor.min(axes))
        if not np.isfinite(largest).all():
            largest = np.abs(np.nan_to_num(tensor, posinf=0, neginf=0)).max(axes)
        self.largest = np.maximum(self.largest, largest)
        self._total, self._runs = self._total + largest, self._runs + 1

    @property
    def usual(self) -> np.ndarray:
        """Return each channel's largest magnitude in a sample, averaged over the samples."""
        return self._total / self._runs


def observe_reach(model: ir.Model, region: list[IntegerOp], data: Data) -> dict[ir.Value, Reach]:
    reach = {value: Reach() for value in tensors_of(region)}
    observers = [(value, observer.observe) for value, observer in reach.items()]
    region_runs(model, region, data).show(observers, "Measuring channels")
    return reach


def region_runs(model: ir.Model, region: list[IntegerOp], data: Data, raw: bool = False) -> Runs:
    tidy(model)
    adjust = None if raw else partial(_visible, region=region)
    # Another tool's method, such as minmax, must see every value to give that tool's ranges.
    in_bands = not raw and model.opset_imports[""] >= _BAND_OPSET and data.has_large_samples
    return Runs(model, data, tensors_of(region), singly=True, adjust=adjust, in_bands=in_bands)


def _visible(tensors: Tensors, region: list[IntegerOp]) -> Tensors:
    """Raise the negative values that a later activation flattens: they need no range."""
    raised = {}
    for op in region:
        if is_op(op.node, "Add") and op.rectifier:
            for value, other in (op.inputs, op.inputs[::-1]):
                if sole_reader(value) and tensors[value].shape == tensors[other].shape:
                    raised[value] = np.maximum(tensors[value], np.minimum(-tensors[other], 0))
        if (floor := _activation_floor(op.output)) is not None:
            raised[op.output] = np.maximum(tensors[op.output], floor)
    return tensors | raised


def _activation_floor(value: ir.Value) -> np.ndarray | None:
    scale = np.ones(1, np.float32)
    # Equalization may have put a Mul before the activation.
    if (mul := sole_reader(value, "Mul")) and (pair := with_constant(mul)):
        value, scale = mul.outputs[0], pair[1]
    nodes = sorted(readers(value), key=lambda node: node.op_type)
    floor = _FLAT_BELOW.get(tuple(node.op_type for node in nodes))
    if floor is None or value.is_graph_output() or (scale <= 0).any():
        return None
    if len(nodes) == 2 and sole_reader(nodes[1].outputs[0]) is not nodes[0]:
        return None
    return floor / scale
