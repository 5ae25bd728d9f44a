"""Running an ONNX graph in torch, with gradients.

Nodes that work on floats run in torch. The others, such as shape arithmetic, and those that the
table of operators lacks, each run in ONNX Runtime, where no gradient crosses them.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from inspect import isfunction, signature
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from pipeline.graph.edit import constant, is_op, optional_operand, produced_by
from pipeline.graph.probe import open_session, relative_error
from pipeline.passes.optimize.rewrite import Decline
from pipeline.passes.training.operators import OPERATORS
from pipeline.passes.training.weights import Weight, find_weights
from pipeline.sessions import session_for
from pipeline_runtime.batching import Arrays
from pipeline_runtime.errors import PipelineError, listing, summary
from pipeline_runtime.sessions.session import Session

Tensors = dict[ir.Value, Tensor]

_TOLERANCE = 0.02


@contextmanager
def best_device() -> Iterator[torch.device]:
    """Yield the GPU if torch has one, held to the kernels whose results repeat, or else the CPU."""
    with torch.enable_grad():
        if not torch.cuda.is_available():
            yield torch.device("cpu")
            return
        before = torch.are_deterministic_algorithms_enabled()
        only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            yield torch.device("cuda")
        finally:
            torch.use_deterministic_algorithms(before, warn_only=only_warned)


class Network:
    def __init__(self, model: ir.Model, device: torch.device, trains: bool = False) -> None:
        self.model, self.device, graph = model, device, model.graph
        if any(True for _ in graph.subgraphs()) or model.functions:
            raise Decline("the graph has branches, loops or functions, which cannot be trained")
        types = (x.dtype for x in (*graph.inputs, *graph.initializers.values()))
        if {*types} & {ir.DataType.STRING, ir.DataType.FLOAT16, ir.DataType.DOUBLE}:
            raise Decline("the graph holds strings, or floats that are not float32")
        self.weights: list[Weight] = find_weights(graph, device) if trains else []
        own, operands = {x.value for x in self.weights}, (x for n in graph for x in n.inputs if x)
        self._constants = {
            value: self._tensor(array)
            for value in dict.fromkeys(operands)
            if value not in own and (array := constant(value)) is not None
        }
        self._nodes = [node for node in graph if not is_op(node, "Constant")]
        self._functions = {node: _in_torch(node) for node in self._nodes}
        self._last_readers = {value: node for node in self._nodes for value in node.inputs}
        self._sessions: dict[ir.Node, Session] = {}
        self._blocking: set[ir.Node] = set()
        self._floats: set[ir.Value] = set()
        self.run_bytes = 0
        """The size of all the values of the last run, which a backward pass may need."""

    def run(
        self, arrays: Arrays, wanted: Collection[ir.Value], watched: Collection[ir.Value] = ()
    ) -> Tensors:
        """Return the wanted values. They have gradients by the weights and the watched values."""
        values = self._constants | {x.value: x.current() for x in self.weights}
        values |= {x: self._tensor(arrays[str(x.name)]) for x in self.model.graph.inputs}
        self.run_bytes, kept = 0, {*wanted, *watched}
        for node in self._nodes:
            results = self._apply(node, [None if x is None else values[x] for x in node.inputs])
            for value, result in zip(node.outputs, results, strict=False):
                starts = value in watched and not result.requires_grad
                values[value] = result.detach().requires_grad_() if starts else result
                self.run_bytes += result.nbytes
                if result.is_floating_point():
                    self._floats.add(value)
            for source in node.inputs:
                if source and self._last_readers[source] is node and source not in kept:
                    values.pop(source, None)
        return {value: values[value] for value in kept}

    def check(self, arrays: Arrays, watched: Collection[ir.Value] = ()) -> None:
        """Decline unless the graph runs, and gradients can get from its outputs to their ends."""
        outputs = self.model.graph.outputs
        try:
            self.run(arrays, outputs, watched)
        except (PipelineError, RuntimeError, TypeError, KeyError) as error:
            raise Decline(f"the graph does not run in torch: {summary(error)}") from error
        reached = self._floats.intersection(outputs)
        for node in reversed(self._nodes):
            if reached.intersection(node.outputs):
                reached |= self._floats.intersection(node.inputs)
        if kinds := {n.op_type for n in self._blocking if reached.intersection(n.outputs)}:
            raise Decline(f"no gradient can cross {listing(sorted(kinds))}")

    def check_outputs(self, arrays: Arrays) -> None:
        """Decline unless torch gives the outputs that ONNX Runtime does."""
        with torch.no_grad():
            results = self.run(arrays, self.model.graph.outputs)
        own = {str(value.name): result.cpu().numpy() for value, result in results.items()}
        expected = open_session(self.model, [], optimize=False).run(arrays)
        if relative_error(expected, own) > _TOLERANCE:
            raise Decline("the graph gives other outputs in torch than in ONNX Runtime")

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.device)

    def _apply(self, node: ir.Node, inputs: list[Tensor | None]) -> Sequence[Tensor]:
        given = [x for x in inputs if x is not None]
        function = self._functions[node]
        if function and (any(x.is_floating_point() for x in given) or is_op(node, "Shape")):
            with suppress(NotImplementedError):
                result = function(*inputs)
                return [result] if isinstance(result, Tensor) else result
        if any(x.requires_grad for x in given):
            self._blocking.add(node)
        named = enumerate(inputs)
        arrays = {f"x{i}": x.detach().cpu().numpy() for i, x in named if x is not None}
        if node not in self._sessions:
            self._sessions[node] = self._open(node, arrays)
        return [*map(self._tensor, self._sessions[node].run(arrays).values())]

    def _open(self, node: ir.Node, arrays: Arrays) -> Session:
        """Open a session of this node alone."""
        values = {
            name: ir.val(name, ir.tensor(x).dtype, [None] * x.ndim) for name, x in arrays.items()
        }
        inputs = [values.get(f"x{index}") for index in range(len(node.inputs))]
        outputs = [ir.val(f"y{index}") for index in range(len(node.outputs))]
        alone = ir.Node(node.domain, node.op_type, inputs, node.attributes, outputs=outputs)
        opsets = self.model.opset_imports
        graph = ir.Graph([*values.values()], outputs, nodes=[alone], opset_imports=opsets, name="g")
        proto = ir.to_proto(ir.Model(graph, ir_version=self.model.ir_version))
        return session_for(proto.SerializeToString(), threads=1, optimize=False)


def _in_torch(node: ir.Node) -> Callable[..., Any] | None:
    """Return the node as a function of its inputs, if the table has one that takes them all."""
    function = OPERATORS.get(f"{node.domain}.{node.op_type}".removeprefix("."))
    if function is None or (len(node.outputs) > 1 and not is_op(node, "Split")):
        return None
    attributes = {name: item.value for name, item in node.attributes.items()}
    if is_op(node, "QuantizeLinear"):
        attributes["levels"] = _levels(node)
    try:
        if isfunction(function):
            signature(function).bind(*node.inputs, **attributes)
    except TypeError:
        return None
    return partial(function, **attributes)


def _levels(quantize: ir.Node) -> tuple[int, int]:
    """Return the range of a QuantizeLinear's results, which is that of its zero point's type."""
    zero_point = optional_operand(quantize, 2)
    if earlier := produced_by(zero_point, "QuantizeLinear"):
        return _levels(earlier)
    array = constant(zero_point)
    limits = np.iinfo(np.uint8 if array is None else array.dtype)
    return limits.min, limits.max
