"""MatMul and Gemm with a constant weight, and the weights that several of them share."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import is_op, nodes_behind, operand, produced_by, sole_reader
from pipeline.graph.linear import Linear
from pipeline.graph.operators import ELEMENTWISE
from pipeline.passes.quantize.layers import Layer
from pipeline.passes.quantize.layers.embedding import Embedding

# The least value that each activation function can return.
_LOWER_BOUNDS = {"Relu": 0.0, "Sigmoid": 0.0, "Softmax": 0.0, "Gelu": -0.171, "HardSwish": -0.375}
# With fewer, each layer gets a smoothed copy, and together they are still smaller than in float.
_FEWEST_SHARERS = 4
_LONGEST_ROW = 8


class LinearLayer(Layer):
    def __init__(self, linear: Linear) -> None:
        self.linear, self.node, self.name = linear, linear.node, linear.name
        self.width = len(linear.weight)

    @property
    def input(self) -> ir.Value:
        return self.linear.input

    @property
    def matrix(self) -> np.ndarray:
        return self.linear.weight[np.newaxis]

    @property
    def bias(self) -> np.ndarray:
        return self.linear.bias.reshape(1, 1, -1)

    def rows(self, tensor: np.ndarray, limit: int, random: np.random.Generator) -> np.ndarray:
        """Sample rows, and shorten the huge ones of attention sinks, which would drown the rest."""
        rows = super().rows(tensor, limit, random)
        lengths = np.linalg.norm(rows, axis=-1, keepdims=True)
        longest = _LONGEST_ROW * np.median(lengths) if rows.size else 0
        if self.reads_windows or not longest > 0:
            return rows
        return rows * (longest / np.maximum(lengths, longest))

    @property
    def lower_bound(self) -> float | None:
        """Return the least value that the layer's input can have, where the graph shows one."""
        node = produced_by(self.input, *_LOWER_BOUNDS)
        return _LOWER_BOUNDS[node.op_type] if node else None

    @property
    def reads_windows(self) -> bool:
        """Tell whether a row holds neighbouring frames, whose channels are strongly correlated."""
        flat = produced_by(self.input, "Reshape")
        windows = produced_by(flat.inputs[0], "Gather") if flat else None
        return windows is not None and bool(produced_by(windows.inputs[1], "Add"))

    @property
    def reads_patches(self) -> bool:
        """Tell whether a row holds a part of the model's own input, such as an image's pixels."""
        nodes = nodes_behind([self.input], lambda node: is_op(node, "Reshape", "Transpose"))
        is_first = any(operand(node, 0).is_graph_input() for node in nodes)
        return is_first and any(is_op(node, "Transpose") for node in nodes)

    @property
    def reads_attention(self) -> bool:
        value = self.input
        while node := produced_by(value, "Gather", "Flatten"):
            value = operand(node, 0)
        return bool(produced_by(value, "Attention"))

    @property
    def reads_gated(self) -> bool:
        """Tell whether the input is a product of two projections.

        A SiLU or a GELU that is spelled out is a product too, but has only one projection.
        """
        if not produced_by(self.input, "Mul"):
            return False
        nodes = nodes_behind([self.input], lambda node: is_op(node, *ELEMENTWISE))
        values = {value for node in nodes for value in node.inputs}
        return sum(bool(produced_by(x, "MatMul", "Gemm", "Split")) for x in values) == 2

    @property
    def is_head(self) -> bool:
        last = sole_reader(self.linear.output, "Softmax", "LogSoftmax", "Sigmoid")
        return (last.outputs[0] if last else self.linear.output).is_graph_output()


@dataclass
class Tie:
    """A weight that is stored once for several uses, so that no use may adapt it to its input."""

    embedding: Embedding | None = None
    stored: ir.Value | None = None
    """The integers, once the first layer has written them."""
    scales: ir.Value | None = None
    """The scales of its blocks, once they are written."""


def find_ties(layers: list[LinearLayer], embeddings: list[Embedding]) -> dict[LinearLayer, Tie]:
    ties: dict[LinearLayer, Tie] = {}
    by_source = defaultdict(list)
    for layer in layers:
        by_source[layer.linear.weight_source].append(layer)
    for sharers in by_source.values():
        if len(sharers) >= _FEWEST_SHARERS:
            ties |= dict.fromkeys(_holding(sharers[0].matrix, sharers), Tie())
    for embedding in embeddings:
        # Compared by content, because exporters copy tied weights.
        ties |= dict.fromkeys(_holding(embedding.matrix, layers), Tie(embedding))
    return ties


def _holding(matrix: np.ndarray, layers: list[LinearLayer]) -> list[LinearLayer]:
    return [layer for layer in layers if np.array_equal(layer.matrix, matrix)]
