"""Whether a graph is a classifier that takes images of another size, and its form that does."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import is_op, readers
from pipeline.graph.probe import fixed_batch, raised_copy, run_probes
from pipeline.passes.optimize.rewrite import Decline
from pipeline_runtime.errors import PipelineError

_OPSET = 18
_POOLINGS = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax", "ReduceSum")
_CONVOLUTIONS = ("Conv", "QLinearConv", "ConvInteger")
# The kernels waste least on multiples of a network's stride, which is about a seventh of the side.
_CELLS = 7
_LEAST_SHARE, _MOST_SHARE = 0.5, 0.75


@dataclass(frozen=True)
class Network:
    model: ir.Model
    axes: tuple[int, int]
    """Those of the input's height and width."""
    sides: tuple[int, int]

    def sides_at(self, size: int) -> list[int]:
        """Return the height and width of an image whose shorter side is ``size``."""
        return [round(side * size / min(self.sides)) for side in self.sides]

    def work_at(self, size: int) -> float:
        return (size / min(self.sides)) ** 2

    @property
    def smaller_sizes(self) -> list[int]:
        side = min(self.sides)
        step = 1 << max(side // _CELLS, 1).bit_length() - 1
        return [n for n in range(step, side, step) if _LEAST_SHARE <= n / side <= _MOST_SHARE]

    def taking(self, size: int) -> ir.Model:
        """Return a copy of the model that takes both its own size and this one.

        ONNX Runtime fuses a sum into a convolution only if it knows that their shapes are equal. So
        each axis of a feature map is named after its lengths at both sizes and at two batch sizes.
        """
        model = self.model.clone()
        (image,), (output,) = model.graph.inputs, model.graph.outputs
        assert image.shape and image.dtype
        shapes, dtype = np.ones((3, 4), int), image.dtype.numpy()
        shapes[:, 1:] = image.shape[1:]
        shapes[1, self.axes], shapes[2, 0] = self.sides_at(size), fixed_batch(model) or 2
        values = [image, *(value for node in model.graph.all_nodes() for value in node.outputs)]
        for value in values:
            value.shape = None
        try:
            probes = run_probes(model, [{str(image.name): np.zeros(x, dtype)} for x in shapes])
        except PipelineError as error:
            raise Decline(f"the network does not take {size} pixels: {error}") from error
        if len({(probe.shape(output)[1:]) for probe in probes}) > 1 or any(
            probe.shape(output)[0] != shape[0] for probe, shape in zip(probes, shapes, strict=True)
        ):
            raise Decline(f"the output has another shape at {size} pixels")
        for value in values:
            seen = [probe.shapes.get(str(value.name), ()) for probe in probes]
            if value.type and (value is output or {*map(len, seen)} == {4}):
                value.shape = ir.Shape([*map(_axis, zip(*seen, strict=True))])
        return model


def _axis(lengths: tuple[int, ...]) -> int | str:
    return lengths[0] if len(set(lengths)) == 1 else "look_" + "_".join(map(str, lengths))


def find_network(model: ir.Model) -> Network:
    """Return the network, or raise ``Decline`` with the reason why it cannot have a first look."""
    graph = model.graph
    if len(graph.inputs) != 1 or len(shape := graph.inputs[0].shape or ()) != 4:
        raise Decline("the model does not take one batch of images")
    if len(graph.outputs) != 1:
        raise Decline("the model has several outputs, and only class scores say when they are sure")
    if not all(isinstance(axis, int) for axis in shape[1:]):
        raise Decline("the image's size is not fixed. Add fix_shapes")
    if (fixed_batch(model) or 1) > 1:
        raise Decline("the batch's size is fixed, so a few images cannot have a second look alone")
    unpooled = _before_pooling(graph.inputs[0])
    if not any(is_op(value.producer(), *_CONVOLUTIONS) for value in unpooled):
        raise Decline("the network has no convolutions")
    if graph.outputs[0] in unpooled:
        raise Decline("the network does not pool over the whole image, so it takes only one size")
    if not (raised := raised_copy(model, _OPSET)):
        raise Decline(f"the model cannot be raised to opset {_OPSET}")
    first, middle, last = (n for n in shape[1:] if isinstance(n, int))
    if last < min(first, middle):
        return Network(raised, (1, 2), (first, middle))
    return Network(raised, (2, 3), (middle, last))


def _before_pooling(image: ir.Value) -> set[ir.Value]:
    """Return the values that the image reaches without being pooled."""
    pending, found = [image], {image}
    while pending:
        nodes = (node for node in readers(pending.pop()) if not is_op(node, *_POOLINGS))
        new = {value for node in nodes for value in node.outputs} - found
        pending += new
        found |= new
    return found
