"""Every constant of a graph, wherever it sits, and the operators that end up reading it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from pipeline.graph.edit import is_op

MOVES = ("Cast", "Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_PASSES_ON = (*MOVES, "CastLike", "Slice", "Split", "Concat", "Expand", "Tile")
# The inputs that hold a layer's weights.
_WEIGHTS = {
    **dict.fromkeys(("MatMul", "Gemm", "FusedMatMul", "FusedGemm"), (0, 1)),
    **dict.fromkeys(("Conv", "ConvTranspose", "DeformConv", "FusedConv", "Attention"), (1,)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2)),
    "Einsum": (0, 1, 2),
    "Gather": (0,),
    "EmbedLayerNormalization": (2, 3),
}
FEWEST_WEIGHTS = 1024


@dataclass(frozen=True, eq=False)
class Weight:
    value: ir.Value
    tensor: ir.TensorProtocol

    @cached_property
    def uses(self) -> list[tuple[ir.Node, int]]:
        return list(_final_uses(self.value))

    @property
    def names(self) -> list[str]:
        """Return the names of the layers that read it. An embedding goes by its table's name."""
        owners = (self.value if is_op(node, "Gather") else node for node, _ in self.uses)
        return list(dict.fromkeys(str(owner.name) for owner in owners)) or [str(self.value.name)]

    @property
    def is_float(self) -> bool:
        return self.tensor.dtype.is_floating_point() and self.tensor.dtype.bitwidth > 8

    @property
    def is_integer(self) -> bool:
        """Tell whether it holds integers of at most a byte each."""
        return self.tensor.dtype.is_integer() and self.tensor.dtype.bitwidth <= 8

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.tensor.shape.numpy()) > 1

    @property
    def is_of_layers(self) -> bool:
        """Tell whether it is only ever multiplied with, or looked up in."""
        is_weight = (index in _WEIGHTS.get(node.op_type, ()) for node, index in self.uses)
        return bool(self.uses) and all(is_weight) and not self.value.is_graph_output()


def find_weights(graph: ir.Graph) -> list[Weight]:
    """Return every constant of a graph, also those inside branches and loops."""
    values = [value for body in (graph, *graph.subgraphs()) for value in body.initializers.values()]
    values += [node.outputs[0] for node in graph.all_nodes() if is_op(node, "Constant")]
    tensors = ((x, ir.convenience.get_const_tensor(x)) for x in values if not x.is_graph_input())
    return [Weight(value, tensor) for value, tensor in tensors if tensor is not None]


def _final_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    for node, index in value.uses():
        if is_op(node, *_PASSES_ON) and (index == 0 or is_op(node, "Concat")):
            for result in node.outputs:
                yield from _final_uses(result)
        elif not is_op(node, "Shape", "Size", "CastLike"):
            yield node, index
