"""Which of a graph's constants may be trained, and how far.

Embedding tables stay as they are: the rows that the samples lack would be left behind.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from pipeline.graph.edit import constant, is_op, sole_reader
from pipeline.passes.training.operators import rounded

_WEIGHT_OPERANDS = {
    "MatMul": (1,),
    **dict.fromkeys(("Gemm", "Conv", "RMSNormalization", "LayerNormalization"), (1, 2)),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), (1, 2)),
    "MatMulIntegerToFloat": (6,),
    "MatMulNBits": (5,),
}
# Without VNNI, a kernel adds the products of two neighbouring weights in sixteen bits.
_PAIR_LIMIT = 128


@dataclass(frozen=True)
class Weight:
    value: ir.Value
    tensor: torch.Tensor
    bounds: tuple[torch.Tensor, torch.Tensor] | None = None
    """The range of each of an integer weight's levels, which are trained as floats."""

    def current(self) -> torch.Tensor:
        return self.tensor if self.bounds is None else rounded(self.tensor)

    def confine(self) -> None:
        if self.bounds:
            self.tensor.data.clamp_(*self.bounds)

    def write_back(self) -> None:
        assert self.value.const_value
        array = self.current().detach().cpu().numpy().astype(self.value.const_value.dtype.numpy())
        self.value.const_value = ir.tensor(array, name=self.value.name)


def find_weights(graph: ir.Graph, device: torch.device) -> list[Weight]:
    def tensor(array: Any) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.float32, device=device)

    weights = []
    for value in graph.initializers.values():
        if (array := constant(value)) is None or not array.ndim or not value.uses():
            continue
        if array.dtype == np.float32 and _is_weight(value, array.ndim):
            weights.append(Weight(value, tensor(array).requires_grad_()))
        elif bounds := _level_bounds(value, array):
            low, high = map(tensor, bounds)
            weights.append(Weight(value, tensor(array).requires_grad_(), (low, high)))
    return weights


def _is_weight(value: ir.Value, rank: int) -> bool:
    return all(
        _is_weight(node.outputs[0], rank)
        if is_op(node, "Transpose")
        else index in _WEIGHT_OPERANDS.get(node.op_type, ()) or (is_op(node, "Add") and rank == 1)
        for node, index in value.uses()
    )


def _level_bounds(value: ir.Value, levels: np.ndarray) -> tuple[Any, Any] | None:
    """Return the lowest and highest levels of an integer bias or a convolution's int8 weights."""
    restore = sole_reader(value, "DequantizeLinear")
    layer = restore and restore.inputs[0] is value and sole_reader(restore.outputs[0])
    if not (restore and layer and _is_weight(restore.outputs[0], levels.ndim)):
        return None
    if levels.dtype == np.int32:
        # Float32 holds no larger whole numbers exactly.
        return (-(2**24), 2**24) if np.abs(levels).max() < 2**24 else None
    if levels.dtype != np.int8 or not is_op(layer, "Conv"):
        return None
    wide = levels.astype(np.int32)
    largest = np.abs(wide).max()
    return -_highest(-wide).clip(max=largest), _highest(wide).clip(max=largest)


def _highest(levels: np.ndarray) -> np.ndarray:
    """Give each weight half of the room that is left beside its larger neighbour in the kernel."""
    in_order = np.moveaxis(levels, 1, -1).clip(0)
    rows = in_order.reshape(len(levels), -1)
    padded = np.pad(rows, [(0, 0), (1, 1)])
    room = (_PAIR_LIMIT - rows - np.maximum(padded[:, :-2], padded[:, 2:])).clip(0)
    return np.moveaxis((rows + room // 2).reshape(in_order.shape), -1, 1)
