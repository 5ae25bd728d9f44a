"""The passes over the calibration data, before equalization and after it."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from pipeline.core.batching import batch_size, repeat_to
from pipeline.core.progress import track
from pipeline.data.batches import Data
from pipeline.graph.edit import is_op, operand, readers, sole_reader, with_constant
from pipeline.graph.files import tidy
from pipeline.graph.probe import fixed_batch, open_session
from pipeline.passes.quantize.convolutions.layer import Convolution
from pipeline.passes.quantize.convolutions.observers import Moments, Reach
from pipeline.passes.quantize.convolutions.region import Kernel, tensors_of
from pipeline.passes.quantize.histograms import Histogram

Tensors = dict[ir.Value, np.ndarray]

# More patches than this for a layer cost time and do not improve its rounding.
_PATCHES = 8192
_LEAST_PATCHES_PER_RUN = 32
_COVARIANCE_BYTES = 640 * 2**20
# Below these inputs, each activation is within 0.003 of zero.
_FLAT_BELOW = {("HardSwish",): -3.0, ("Gelu",): -3.2, ("Mul", "Sigmoid"): -8.0}


def observe_reach(model: ir.Model, kernels: list[Kernel], data: Data) -> dict[ir.Value, Reach]:
    observers = {value: Reach() for value in tensors_of(kernels)}
    for tensors in _runs(model, kernels, data, "Measuring channels"):
        tensors = _visible(tensors, kernels)
        for value, observer in observers.items():
            observer.observe(tensors[value])
    return observers


def observe_distributions(
    model: ir.Model,
    kernels: list[Kernel],
    layers: list[Convolution],
    histograms: dict[ir.Value, Histogram],
    data: Data,
    as_they_are: bool,
) -> dict[ir.Node, Moments]:
    """Fills the histograms, and returns the moments of these layers."""
    runs = sum(-(-batch_size(batch.arrays) // _run_size(model)) for batch in data)
    rows = max(_PATCHES // runs, _LEAST_PATCHES_PER_RUN)
    moments = {layer.node: Moments(layer, rows) for layer in layers}
    for tensors in _runs(model, kernels, data, "Calibrating convolutions"):
        tensors = tensors if as_they_are else _visible(tensors, kernels)
        for value, histogram in histograms.items():
            histogram.observe(tensors[value])
        for node, observer in moments.items():
            observer.observe(tensors[operand(node, 0)])
    return moments


def in_rounds(layers: list[Convolution]) -> Iterator[list[Convolution]]:
    """The layers to observe together. A 3×3 layer's covariance is nine times its weights."""
    chosen: list[Convolution] = []
    total = 0
    for layer in layers:
        size = layer.groups * layer.weight[0].size ** 2 * layer.weight.itemsize
        if chosen and total + size > _COVARIANCE_BYTES:
            yield chosen
            chosen, total = [], 0
        chosen.append(layer)
        total += size
    yield chosen


def _run_size(model: ir.Model) -> int:
    """One sample at a time where the model allows it, because a run returns every tensor."""
    return fixed_batch(model) or 1


def _runs(model: ir.Model, kernels: list[Kernel], data: Data, title: str) -> Iterator[Tensors]:
    tidy(model)
    values = tensors_of(kernels)
    inside = [value for value in values if not value.is_graph_input()]
    session, size = open_session(model, inside, optimize=True), _run_size(model)
    for batch in track(data, title, data.batch_count):
        for start in range(0, batch_size(batch.arrays), size):
            inputs = repeat_to({name: a[start:] for name, a in batch.arrays.items()}, size)
            named = inputs | session.run(inputs, [str(value.name) for value in inside])
            yield {value: named[str(value.name)] for value in values}


def _visible(tensors: Tensors, kernels: list[Kernel]) -> Tensors:
    """Raise the negative values that a later activation flattens: they need no range."""
    raised = {}
    for kernel in kernels:
        if is_op(kernel.node, "Add") and kernel.rectifier:
            for value, other in (kernel.inputs, kernel.inputs[::-1]):
                if sole_reader(value) and tensors[value].shape == tensors[other].shape:
                    raised[value] = np.maximum(tensors[value], np.minimum(-tensors[other], 0))
        if (floor := _activation_floor(kernel.output)) is not None:
            raised[kernel.output] = np.maximum(tensors[kernel.output], floor)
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
