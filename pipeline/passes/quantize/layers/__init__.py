"""A graph's layers, each seen as ``rows @ matrix + bias``, so that one algorithm serves all."""

from abc import ABC, abstractmethod

import numpy as np
import onnx_ir as ir


class Layer(ABC):
    name: str

    @property
    @abstractmethod
    def input(self) -> ir.Value: ...

    @property
    @abstractmethod
    def matrix(self) -> np.ndarray:
        """``[groups, inputs, outputs]``, with the inputs in the order of the integer kernels."""

    @property
    def bias(self) -> np.ndarray:
        """``[groups, 1, outputs]``, or one zero if the layer cannot have a bias."""
        return np.zeros((1, 1, 1), np.float32)

    def rows(self, tensor: np.ndarray, limit: int, random: np.random.Generator) -> np.ndarray:
        """``[groups, rows, inputs]``: at most ``limit`` of the rows that this input gives."""
        rows = tensor.reshape(1, -1, tensor.shape[-1])
        return rows[:, sample(rows.shape[1], limit, random)]

    def least_scales(self, bias: np.ndarray, input_scale: float) -> np.ndarray | float | None:
        """What the weights' scales may not fall below, if anything."""
        return None


def sample(count: int, limit: int, random: np.random.Generator) -> np.ndarray:
    return np.sort(random.choice(count, min(count, limit), replace=False))
