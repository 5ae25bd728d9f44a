"""Small questions about a graph, and edits to it."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph.weights import array_of, kept_for

Use = tuple[ir.Node, int]

_NOT_TENSORS = {"Loop", "SplitToSequence", "ZipMap", "Optional"}
_NOT_TENSORS |= {f"Sequence{verb}" for verb in ("Construct", "Empty", "Insert", "Erase", "Map")}
RUNTIME_DOMAIN = "com.microsoft"


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def is_runtime_op(node: ir.Node | None, *op_types: str) -> bool:
    """Tell whether a node is one of these operators of ONNX Runtime's own."""
    return node is not None and node.domain == RUNTIME_DOMAIN and node.op_type in op_types


def produced_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if is_op(node, *op_types) else None


def constant(value: ir.Value | None) -> np.ndarray | None:
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else array_of(tensor)


def scalar(value: ir.Value | None) -> float | None:
    array = constant(value)
    return array.item() if array is not None and array.size == 1 else None


def holds_tensor(value: ir.Value) -> bool:
    if value.type is not None:
        return isinstance(value.type, ir.TensorType)
    return getattr(value.producer(), "op_type", None) not in _NOT_TENSORS


def readers(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that read the value's content, rather than only its shape."""
    return [node for node in value.consumers() if not is_op(node, "Shape")]


def sole_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    nodes = readers(value)
    if len(nodes) != 1 or value.is_graph_output() or nodes[0].graph is not value.graph:
        return None
    return nodes[0] if not op_types or is_op(nodes[0], *op_types) else None


def with_constant(node: ir.Node) -> tuple[ir.Value, np.ndarray] | None:
    """Return a two-input node's variable input and its constant one, in either order."""
    for variable, other in (node.inputs[:2], node.inputs[1::-1]):
        if variable is not None and (array := constant(other)) is not None:
            return variable, array
    return None


def nodes_behind(
    values: Iterable[ir.Value | None],
    includes: Callable[[ir.Node], bool],
    passes: Callable[[ir.Node], bool] = lambda node: True,
) -> set[ir.Node]:
    """Return the nodes that the values depend on, so far as ``includes`` accepts them.

    The walk goes on backwards only through the nodes that ``passes`` accepts.
    """
    pending, found = list(values), set()
    while pending:
        node = value.producer() if (value := pending.pop()) is not None else None
        if node is not None and node not in found and includes(node):
            found.add(node)
            pending += node.inputs if passes(node) else ()
    return found


def replace(old: ir.Value, new: ir.Value, except_for: Sequence[Use] = ()) -> None:
    """Make ``new`` stand wherever ``old`` did, under its name if it is a graph output."""
    if old.is_graph_output():
        if new.producer() is None or new.is_graph_output():
            new = Builder(old.producer()).op("Identity", new)
        name, old.name = old.name, f"{old.name}_replaced"
        new.name, new.shape, new.type = name, old.shape, old.type
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    for node, index in except_for:
        node.replace_input_with(index, old)


class Builder:
    """Adds nodes just before an existing one. Arrays among the inputs become initializers."""

    def __init__(self, before: ir.Node | None) -> None:
        assert before is not None and before.graph is not None
        self._before, self._graph = before, before.graph

    def constant(self, array: np.ndarray | np.generic, name: str = "constant") -> ir.Value:
        taken = self._graph.initializers
        unique = next(n for i in count(len(taken)) if (n := f"{name}_{i}") not in taken)
        kept = kept_for(self._graph, np.array(array, order="C", copy=None))
        tensor = ir.tensor(kept, name=unique)
        value = ir.val(unique, tensor.dtype, array.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def node(
        self, op_type: str, inputs: Sequence[Any], outputs: int, domain: str = "", **attributes: Any
    ) -> ir.Node:
        values = [
            self.constant(item) if isinstance(item, np.ndarray | np.generic) else item
            for item in inputs
        ]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs)
        self._graph.insert_before(self._before, node)
        if domain == RUNTIME_DOMAIN:
            self._graph.opset_imports[domain] = 1
        return node

    def op(self, op_type: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, 1, domain, **attributes).outputs[0]

    def split(self, value: ir.Value, widths: Sequence[int]) -> Sequence[ir.Value]:
        return self.node("Split", [value, ints(*widths)], len(widths), axis=-1).outputs


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)
