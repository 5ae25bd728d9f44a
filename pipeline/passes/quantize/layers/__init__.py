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
        """Return the weights as ``[groups, inputs, outputs]``, in the integer kernels' order."""

    @property
    def bias(self) -> np.ndarray:
        """Return the bias as ``[groups, 1, outputs]``, or one zero if the layer cannot have one."""
        return np.zeros((1, 1, 1), np.float32)

    def rows(self, tensor: np.ndarray, limit: int, random: np.random.Generator) -> np.ndarray:
        """Return at most ``limit`` of the rows of this input, as ``[groups, rows, inputs]``."""
        rows = tensor.reshape(1, -1, tensor.shape[-1])
        return rows[:, sample(rows.shape[1], limit, random)]

    def least_scales(self, bias: np.ndarray, input_scale: float) -> np.ndarray | float | None:
        """Return what the weights' scales may not fall below, if anything."""
        return None


def sample(count: int, limit: int, random: np.random.Generator) -> np.ndarray:
    return np.sort(random.choice(count, min(count, limit), replace=False))
