"""``y = x @ W + b`` with constant W and b, however the graph spells it."""

from dataclasses import dataclass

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
    replace,
    sole_reader,
    with_constant,
)


@dataclass
class Linear:
    node: ir.Node
    """The MatMul or Gemm."""
    weight: np.ndarray
    """``[inputs, outputs]``"""
    bias: np.ndarray
    output: ir.Value
    """The value after the bias."""

    @property
    def input(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def name(self) -> str:
        return str(self.node.name or self.output.name)

    @property
    def weight_source(self) -> ir.Value:
        """Return the constant that holds the weight, which other nodes may read too."""
        value = operand(self.node, 1)
        return operand(transpose, 0) if (transpose := produced_by(value, "Transpose")) else value

    def replace(self, result: ir.Value) -> None:
        replace(self.output, result)
        # A Shape that reads the MatMul before its bias would keep the old weight alive.
        self.node.outputs[0].replace_all_uses_with(result)


def match_linear(node: ir.Node) -> Linear | None:
    weight = _weight(operand(node, 1)) if is_op(node, "MatMul", "Gemm") else None
    if weight is None or weight.ndim != 2 or weight.dtype != np.float32:
        return None
    if attribute(node, "transA", 0) or constant(node.inputs[0]) is not None:
        return None
    if attribute(node, "transB", 0):
        weight = weight.T
    if (alpha := attribute(node, "alpha", 1.0)) != 1:
        weight = weight * np.float32(alpha)
    width, output = weight.shape[1], node.outputs[0]
    bias = np.zeros(width, np.float32)
    if (addend := optional_operand(node, 2)) is not None:
        array = constant(addend)
        if array is None or array.shape not in ((), (1,), (width,), (1, width)):
            return None
        bias = bias + np.float32(attribute(node, "beta", 1.0)) * array.reshape(-1)
    elif add := sole_reader(output, "Add"):
        pair = with_constant(add)
        if pair and pair[1].shape == (width,):
            bias, output = pair[1], add.outputs[0]
    return Linear(node, weight, bias, output)


def _weight(value: ir.Value) -> np.ndarray | None:
    """Return a constant weight, also behind the Transpose that folding leaves on a large one."""
    transpose = produced_by(value, "Transpose")
    array = constant(transpose.inputs[0] if transpose else value)
    if transpose is None or array is None:
        return array
    return array.transpose(attribute(transpose, "perm"))


def find_linears(graph: ir.Graph) -> list[Linear]:
    return [linear for node in graph if (linear := match_linear(node))]


def build_linear(
    builder: Builder, source: ir.Value, weight: np.ndarray, bias: np.ndarray, name: str
) -> ir.Value:
    matmul = builder.node("MatMul", [source, builder.constant(weight, f"{name}.weight")], 1)
    matmul.name = name
    if not bias.any():
        return matmul.outputs[0]
    return builder.op("Add", matmul.outputs[0], builder.constant(bias, f"{name}.bias"))
