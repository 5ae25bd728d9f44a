"""A constant whose rows are looked up. Each row is one output channel, and so has a scale."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import attribute, constant, is_op, operand, readers
from pipeline.passes.quantize.layers import Layer

# A smaller one, such as BERT's two segment rows, adds noise to every token and saves nothing.
_FEWEST_ROWS, _FEWEST_COLUMNS = 8, 8


class Embedding(Layer):
    def __init__(self, weight: ir.Value, lookups: list[ir.Node]) -> None:
        self.weight, self.lookups, self.name = weight, lookups, str(weight.name)

    @property
    def input(self) -> ir.Value:
        return operand(self.lookups[0], 1)

    @property
    def matrix(self) -> np.ndarray:
        return np.asarray(constant(self.weight)).T[np.newaxis]

    @property
    def has_other_readers(self) -> bool:
        return bool(set(readers(self.weight)) - set(self.lookups))

    def least_scales(self, bias: np.ndarray, input_scale: float) -> float:
        """Keep the scale of the padding's row of zeros above zero."""
        return 1e-30


def find_embeddings(graph: ir.Graph) -> list[Embedding]:
    lookups = defaultdict(list)
    for node in graph:
        is_lookup = is_op(node, "Gather") and attribute(node, "axis", 0) == 0
        weight = constant(node.inputs[0]) if is_lookup else None
        if weight is None or weight.ndim != 2 or weight.dtype != np.float32:
            continue
        rows, columns = weight.shape
        if rows >= _FEWEST_ROWS and columns >= _FEWEST_COLUMNS and np.isfinite(weight).all():
            lookups[operand(node, 0)].append(node)
    return [Embedding(weight, nodes) for weight, nodes in lookups.items()]
