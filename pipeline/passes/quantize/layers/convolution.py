"""A convolution as one matrix for each group, times the patches of its input."""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    attribute,
    constant,
    is_op,
    operand,
    optional_operand,
    produced_by,
    readers,
)
from pipeline.graph.operators import NORMS
from pipeline.passes.quantize.layers import Layer, sample

# Half of int32, which leaves the other half to the weighted sum.
_LARGEST_BIAS = 2**30
_TRANSFORMER_OPS = ("MatMul", "Gemm", "Attention", *NORMS)


class Convolution(Layer):
    def __init__(self, node: ir.Node) -> None:
        self.node, self.name = node, str(node.name or node.outputs[0].name)

    @property
    def obstacle(self) -> str | None:
        """Say why it cannot be quantized. The other members hold only if there is no reason."""
        if self.node.op_type == "ConvTranspose":
            return "a transposed convolution has no integer kernel"
        if produced_by(self.node.inputs[1], "DequantizeLinear"):
            return "it is already quantized"
        for array in (constant(value) for value in self.node.inputs[1:] if value is not None):
            if array is None:
                return "the convolution's weights are not constant"
            if array.dtype != np.float32 or not np.isfinite(array).all():
                return "the convolution's weights are not finite float32"
        return None

    @property
    def input(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def weight(self) -> np.ndarray:
        """Return the weight as ``[outputs, inputs of a group, *kernel]``."""
        return np.asarray(constant(self.node.inputs[1]))

    @property
    def bias(self) -> np.ndarray:
        bias = constant(optional_operand(self.node, 2))
        bias = np.zeros(len(self.weight), np.float32) if bias is None else bias
        return bias.reshape(self.groups, 1, -1)

    @property
    def groups(self) -> int:
        return attribute(self.node, "group", 1)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    @property
    def matrix(self) -> np.ndarray:
        """Return the weight as matrices, among whose inputs the channels vary fastest."""
        weight = np.moveaxis(self.weight, 1, -1)
        return weight.reshape(self.groups, len(weight) // self.groups, -1).swapaxes(1, 2)

    def as_weight(self, matrix: np.ndarray) -> np.ndarray:
        outputs, inputs, *kernel = self.weight.shape
        return np.moveaxis(matrix.swapaxes(1, 2).reshape(outputs, *kernel, inputs), -1, 1)

    def least_scales(self, bias: np.ndarray, input_scale: float) -> np.ndarray:
        """Give tiny weights a coarser scale than they need, so that the bias fits in int32."""
        return np.maximum(np.abs(bias, dtype=np.float64) / _LARGEST_BIAS, 1e-30) / input_scale

    def set_parameters(self, weight: ir.Value, bias: ir.Value) -> None:
        self.node.resize_inputs(3)
        self.node.replace_input_with(1, weight)
        self.node.replace_input_with(2, bias)

    def rescale(self, input_scale: np.ndarray | None, output_scale: np.ndarray | None) -> None:
        """Take ``x / input_scale``, and give ``y / output_scale``."""
        matrix, bias = self.matrix, self.bias
        if input_scale is not None:
            taps = self.weight[0, 0].size
            matrix = matrix * np.tile(input_scale.reshape(self.groups, -1), taps)[..., None]
        if output_scale is not None:
            matrix, bias = (x / output_scale.reshape(bias.shape) for x in (matrix, bias))
        builder = Builder(self.node)
        self.set_parameters(
            builder.constant(self.as_weight(matrix), f"{self.name}.weight"),
            builder.constant(bias.reshape(-1), f"{self.name}.bias"),
        )

    def rows(self, tensor: np.ndarray, limit: int, random: np.random.Generator) -> np.ndarray:
        kernel = np.array(self.weight.shape[2:])
        strides, dilations = (
            np.array(attribute(self.node, name, [1] * len(kernel)))
            for name in ("strides", "dilations")
        )
        spans = (kernel - 1) * dilations + 1
        pads = self._pads(np.array(tensor.shape[2:]), spans, strides)
        padded = np.pad(tensor, [(0, 0), (0, 0), *pads]) if pads.any() else tensor
        grid = (len(tensor), *((padded.shape[2:] - spans) // strides + 1))
        chosen = sample(int(np.prod(grid)), limit, random)
        image, *corner = np.unravel_index(chosen[:, None], grid)
        taps = np.indices(tuple(kernel)).reshape(len(kernel), -1)
        places = [
            c * s + t * d for c, s, t, d in zip(corner, strides, taps, dilations, strict=True)
        ]
        rows = np.moveaxis(padded, 1, -1)[(image, *places)]
        grouped = rows.reshape(*rows.shape[:2], self.groups, -1).transpose(2, 0, 1, 3)
        return grouped.reshape(self.groups, len(chosen), -1)

    def _pads(self, sizes: np.ndarray, spans: np.ndarray, strides: np.ndarray) -> np.ndarray:
        """Return the padding before and after each spatial axis, as ``[axes, 2]``."""
        mode = attribute(self.node, "auto_pad", "NOTSET")
        if not mode.startswith("SAME"):
            return np.reshape(attribute(self.node, "pads", [0] * 2 * len(sizes)), (2, -1)).T
        total = np.maximum((sizes - 1) // strides * strides + spans - sizes, 0)
        before = (total + (mode == "SAME_LOWER")) // 2
        return np.stack([before, total - before], axis=1)


def chained(graph: ir.Graph) -> set[ir.Node]:
    """Return the convolutions that feed or are fed by another, with no transformer part between."""
    links = {node: [x for value in node.outputs for x in readers(value)] for node in graph}
    links = {node: x for node, x in links.items() if not is_op(node, *_TRANSFORMER_OPS)}
    convolutions = {node for node in links if is_op(node, "Conv", "ConvTranspose")}
    fed, feeding = set[ir.Node](), set[ir.Node]()
    for node, later in links.items():
        if node in convolutions or node in fed:
            fed.update(later)
    for node, later in reversed(links.items()):
        if any(x in convolutions or x in feeding for x in later):
            feeding.add(node)
    return convolutions & (fed | feeding)
