"""A convolution as one matrix product for each group, in the order the integer kernels use."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, attribute, constant, optional_operand


@dataclass(frozen=True)
class Convolution:
    """A view of a Conv node whose weight and bias are constant."""

    node: ir.Node

    @property
    def name(self) -> str:
        return str(self.node.name or self.node.outputs[0].name)

    @property
    def weight(self) -> np.ndarray:
        """``[outputs, inputs of a group, *kernel]``"""
        return np.asarray(constant(self.node.inputs[1]))

    @property
    def bias(self) -> np.ndarray:
        bias = constant(optional_operand(self.node, 2))
        return np.zeros(len(self.weight), np.float32) if bias is None else bias

    @property
    def groups(self) -> int:
        return attribute(self.node, "group", 1)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    def matrices(self) -> np.ndarray:
        """``[groups, depth, outputs of a group]``. Along the depth, channels vary fastest."""
        weight = np.moveaxis(self.weight, 1, -1)
        return weight.reshape(self.groups, len(weight) // self.groups, -1).swapaxes(1, 2)

    def as_weight(self, matrices: np.ndarray) -> np.ndarray:
        outputs, inputs, *kernel = self.weight.shape
        return np.moveaxis(matrices.swapaxes(1, 2).reshape(outputs, *kernel, inputs), -1, 1)

    def set_parameters(self, weight: ir.Value, bias: ir.Value) -> None:
        self.node.resize_inputs(3)
        self.node.replace_input_with(1, weight)
        self.node.replace_input_with(2, bias)

    def rescale(self, input_scale: np.ndarray | None, output_scale: np.ndarray | None) -> None:
        """Take ``x / input_scale``, and give ``y / output_scale``."""
        matrices, bias = self.matrices(), self.bias
        if input_scale is not None:
            taps = self.weight[0, 0].size
            matrices = matrices * np.tile(input_scale.reshape(self.groups, -1), taps)[..., None]
        if output_scale is not None:
            matrices = matrices / output_scale.reshape(self.groups, 1, -1)
            bias = bias / output_scale
        builder = Builder(self.node)
        self.set_parameters(
            builder.constant(self.as_weight(matrices), f"{self.name}.weight"),
            builder.constant(bias, f"{self.name}.bias"),
        )

    def patches(self, tensor: np.ndarray, limit: int, random: np.random.Generator) -> np.ndarray:
        """``[groups, rows, depth]``: the inputs of at most ``limit`` output positions."""
        kernel = np.array(self.weight.shape[2:])
        strides, dilations = (
            np.array(attribute(self.node, name, [1] * len(kernel)))
            for name in ("strides", "dilations")
        )
        spans = (kernel - 1) * dilations + 1
        pads = self._pads(np.array(tensor.shape[2:]), spans, strides)
        padded = np.pad(tensor, [(0, 0), (0, 0), *pads]) if pads.any() else tensor
        grid = (len(tensor), *((padded.shape[2:] - spans) // strides + 1))
        count = int(np.prod(grid))
        chosen = np.sort(random.choice(count, min(count, limit), replace=False))
        sample, *corner = np.unravel_index(chosen[:, None], grid)
        taps = np.indices(tuple(kernel)).reshape(len(kernel), -1)
        places = [
            c * s + t * d for c, s, t, d in zip(corner, strides, taps, dilations, strict=True)
        ]
        rows = np.moveaxis(padded, 1, -1)[(sample, *places)]
        grouped = rows.reshape(*rows.shape[:2], self.groups, -1).transpose(2, 0, 1, 3)
        return grouped.reshape(self.groups, len(chosen), -1)

    def _pads(self, sizes: np.ndarray, spans: np.ndarray, strides: np.ndarray) -> np.ndarray:
        """``[axes, 2]``"""
        mode = attribute(self.node, "auto_pad", "NOTSET")
        if not mode.startswith("SAME"):
            return np.reshape(attribute(self.node, "pads", [0] * 2 * len(sizes)), (2, -1)).T
        total = np.maximum((sizes - 1) // strides * strides + spans - sizes, 0)
        before = (total + (mode == "SAME_LOWER")) // 2
        return np.stack([before, total - before], axis=1)
