"""Running a large graph in stages, so that memory follows a stage and not the graph.

A stage is a run of nodes with a session of its own. Its layers' weights are inputs of that session,
so the runtime reads them where they are mapped, and neither copies nor packs them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from pipeline.core import paging
from pipeline.core.memory import trim_heap
from pipeline.core.paging import is_worth_paging, page_out
from pipeline.graph.edit import holds_tensor, is_op
from pipeline.graph.files import load_model, with_temporary_file
from pipeline.graph.weights import array_of, is_large
from pipeline.sessions import Settings
from pipeline.targets.base import DEFAULT_TARGET
from pipeline_runtime.batching import Arrays

STAGE_BYTES = 2**28

Values = dict[str, ort.OrtValue]


def runs_in_stages(model: ir.Model, provider: str | Settings) -> bool:
    """Tell whether a graph is large, runs on the CPU, and has only tensors of numbers."""
    graph, target = model.graph, provider if isinstance(provider, str) else provider.provider
    if target != DEFAULT_TARGET or not is_large(graph):
        return False
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    return all(holds_tensor(x) and x.dtype != ir.DataType.STRING for x in values)


@dataclass(frozen=True)
class _Stage:
    session: ort.InferenceSession
    weights: Values
    inputs: list[str]
    outputs: list[str]
    carried: set[str]
    """The values that later stages read."""

    def run(self, values: Values, buffers: Mapping[str, ort.OrtValue | None]) -> Values:
        """Return the stage's outputs. One that has a buffer is written into it."""
        binding, given = self.session.io_binding(), values | self.weights
        for name in filter(given.__contains__, self.inputs):
            binding.bind_ortvalue_input(name, given[name])
        for name in self.outputs:
            if (buffer := buffers.get(name)) is None:
                binding.bind_output(name)
            else:
                binding.bind_ortvalue_output(name, buffer)
        self.session.run_with_iobinding(binding)
        return dict(zip(self.outputs, binding.get_outputs(), strict=True))


class _Binding:
    def __init__(self) -> None:
        self.inputs: Values = {}
        self.buffers: dict[str, ort.OrtValue | None] = {}
        self.results: Values = {}

    def bind_ortvalue_input(self, name: str, value: ort.OrtValue) -> None:
        self.inputs[name] = value

    def bind_ortvalue_output(self, name: str, value: ort.OrtValue) -> None:
        self.buffers[name] = value

    def bind_output(self, name: str, device: str = "cpu") -> None:
        self.buffers[name] = None

    def get_outputs_as_ortvaluevector(self) -> list[Any]:
        return [value._get_c_value() for value in self.results.values()]

    def synchronize_outputs(self) -> None:
        """Do nothing, since the CPU has finished when a run returns."""


class Stages:
    """Stands in for ONNX Runtime's ``InferenceSession`` on the CPU."""

    def __init__(self, model: Path | ir.Model, options: ort.SessionOptions, **more: Any) -> None:
        model = load_model(model) if isinstance(model, Path) else model.clone()
        graph, parts = model.graph, _cut(model.graph)
        _load_small_weights(model)
        # Each stage's arena would keep its largest tensors.
        options.enable_cpu_mem_arena = False
        self._stages: list[_Stage] = []
        self._facts: dict[str, Any] = {}
        reads = [{value: None for node in part for value in _read_by(node)} for part in parts]
        reads[0] |= dict.fromkeys(x for x in graph.inputs if not x.uses())
        reads[-1] |= dict.fromkeys(x for x in graph.outputs if not x.producer())
        for at, (part, read) in enumerate(zip(parts, reads, strict=True)):
            later = {value for others in reads[at + 1 :] for value in others}
            made = dict.fromkeys(value for node in part for value in node.outputs)
            outputs = [value for value in made if value in later or value.is_graph_output()]
            outputs += [x for x in graph.outputs if not x.producer() and read is reads[-1]]
            taken = [value for value in read if value not in made]
            proto, weights = self._serialized(model, part, taken, outputs)
            session = with_temporary_file(partial(_opened, proto, options, more))
            inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
            self._facts = {x.name: x for x in (*inputs, *session.get_outputs())} | self._facts
            names = [x.name for x in inputs], _names(outputs), {*_names([*later])}
            self._stages.append(_Stage(session, weights, *names))
            page_out()
        self._inputs, self._outputs = _names(graph.inputs), _names(graph.outputs)

    def _serialized(
        self,
        model: ir.Model,
        nodes: list[ir.Node],
        taken: list[ir.Value],
        outputs: list[ir.Value],
    ) -> tuple[onnx.ModelProto, Values]:
        """Return a stage's model, and the weights that it takes as inputs."""
        paged = {
            x: array_of(x.const_value) for x in taken if x.const_value is not None and _is_paged(x)
        }
        view = ir.GraphView(
            [x for x in taken if x in paged or x.is_graph_input() or not x.is_initializer()],
            outputs,
            nodes=nodes,
            initializers=[x for x in taken if x.is_initializer() and x not in paged],
            opset_imports=model.opset_imports,
            name="stage",
        )
        own: Any = {
            "functions": [*model.functions.values()],
            "metadata_props": model.metadata_props,
        }
        proto = ir.to_proto(ir.Model(view, ir_version=max(model.ir_version, 4), **own))  # type: ignore[arg-type]
        for value, declared in zip(view.inputs, proto.graph.input, strict=True):
            if value in paged:
                declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(1, paged[value].shape))
            elif not value.is_graph_input():
                # Rewrites leave types open, and the stage before has inferred this one.
                kind = self._facts[declared.name].type.removeprefix("tensor(").removesuffix(")")
                number = onnx.TensorProto.DataType.Value(kind.upper())
                declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(number, None))
        return proto, _as_values({str(x.name): w for x, w in paged.items()})

    def get_inputs(self) -> list[Any]:
        return [self._facts[name] for name in self._inputs]

    def get_overridable_initializers(self) -> list[Any]:
        return []

    def get_outputs(self) -> list[Any]:
        return [self._facts[name] for name in self._outputs]

    def get_providers(self) -> list[str]:
        return self._stages[0].session.get_providers()

    def get_modelmeta(self) -> Any:
        return self._stages[0].session.get_modelmeta()

    def io_binding(self) -> _Binding:
        return _Binding()

    def run_with_iobinding(self, binding: _Binding, options: object = None) -> None:
        values, binding.results = binding.inputs, {}
        for stage in self._stages:
            values = values | stage.run(values, binding.buffers)
            values = {n: x for n, x in values.items() if n in stage.carried or n in binding.buffers}
            page_out()
        binding.results = {name: values[name] for name in binding.buffers}
        # A cache that grows with each step never fits the blocks that the step before has freed.
        trim_heap()

    def run(self, names: Sequence[str], inputs: Arrays) -> list[np.ndarray]:
        binding = _Binding()
        binding.inputs, binding.buffers = _as_values(inputs), dict.fromkeys(names)
        self.run_with_iobinding(binding)
        return [binding.results[name].numpy() for name in names]

    def sweep(self, feeds: Sequence[Arrays]) -> Iterator[tuple[set[str], Iterator[Arrays]]]:
        """Take all the feeds through one stage before the next.

        For each stage, yield the names that it has values for, and then those of each feed. They
        must be read to their end before the next stage is asked for.
        """
        states = [*feeds]

        def through(stage: _Stage) -> Iterator[Arrays]:
            for at, state in enumerate(states):
                made = stage.run(_as_values(state), {})
                own = {name: x.numpy() for name, x in made.items()}
                # One output of the runtime's would keep all the others of its run in memory.
                kept = state | {n: x.copy() for n, x in own.items() if n in stage.carried}
                states[at] = {n: x for n, x in kept.items() if n in stage.carried}
                yield state | own
            page_out()

        for stage in self._stages:
            yield {*stage.outputs, *states[0]}, through(stage)


def _opened(
    proto: onnx.ModelProto, options: ort.SessionOptions, more: dict[str, Any], path: Path
) -> ort.InferenceSession:
    """Open a stage from a file. A session would keep several copies of weights given as bytes."""
    onnx.save(proto, path, save_as_external_data=True, size_threshold=paging.LEAST_PAGED_BYTES)
    return ort.InferenceSession(path, options, **more)


def _names(values: Sequence[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]


def _as_values(arrays: Arrays) -> Values:
    return {
        name: ort.OrtValue.ortvalue_from_numpy(np.asarray(x, order="C"))
        for name, x in arrays.items()
    }


def _is_paged(value: ir.Value) -> bool:
    """Tell whether a value is a layer's weight. Other operators may need theirs to be constant."""
    tensor = value.const_value
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or not is_worth_paging(tensor.nbytes):
        return False
    kinds = "MatMul", "Gemm", "Gather", "Transpose", "Shape"
    return not value.is_graph_input() and all(is_op(x, *kinds) for x in value.consumers())


def _load_small_weights(model: ir.Model) -> None:
    """Read the weights that a stage holds itself, since it has no folder to find them in."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            tensor = value.const_value
            is_input = graph is model.graph and _is_paged(value)
            if isinstance(tensor, ir.ExternalTensor) and not is_input:
                value.const_value = ir.Tensor(array_of(tensor), tensor.dtype, name=value.name)


def _read_by(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the values of a node's graph that it reads, also from inside its branches."""
    for inner in ir.traversal.RecursiveGraphIterator([node]):  # type: ignore[arg-type]
        yield from (x for x in inner.inputs if x is not None and x.graph is node.graph)


def _cut(graph: ir.Graph) -> list[list[ir.Node]]:
    """Return runs of nodes that each read about ``STAGE_BYTES`` of weights."""
    parts: list[list[ir.Node]] = [[]]
    places: dict[ir.Node | None, int] = {}
    size = 0
    for node in graph:
        if is_op(node, "Shape") and (source := node.inputs[0]) and source.producer() in places:
            # Beside its input, so that no later stage needs that for its shape alone.
            places[node] = places[source.producer()]
        else:
            weights = (x.const_value for x in _read_by(node) if not is_op(node, "Shape"))
            own = sum(tensor.nbytes for tensor in weights if tensor is not None)
            # A weight that has just been transposed stays with its layer, which reads none itself.
            if size and is_worth_paging(own) and size + own > STAGE_BYTES:
                parts, size = [*parts, []], 0
            size, places[node] = size + own, len(parts) - 1
        parts[places[node]].append(node)
    return parts
