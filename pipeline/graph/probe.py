"""Running a graph on synthetic inputs, to compare its outputs and to learn its shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from pipeline.core.batching import Arrays
from pipeline.core.signature import Signature
from pipeline.graph.files import input_spec, unmap_weights
from pipeline.runtime.session import Session

Shape = tuple[int, ...]

_NOT_TENSORS = {"Loop", "SplitToSequence", "SequenceConstruct", "SequenceEmpty", "SequenceInsert"}


@dataclass(frozen=True)
class Probe:
    """The outputs of one run, and the shape that every value had in it."""

    outputs: Arrays
    shapes: dict[str, Shape]

    def shape(self, value: ir.Value) -> Shape:
        if value.const_value is not None:
            return tuple(value.const_value.shape.numpy())
        return self.shapes[str(value.name)]


def open_session(model: ir.Model, extra_outputs: Sequence[ir.Value], optimize: bool) -> Session:
    """A session that can also return values from inside the graph."""
    outputs = model.graph.outputs
    count = len(outputs)
    outputs.extend(value for value in extra_outputs if not value.is_graph_output())
    try:
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.onnx")
            ir.save(model, path, external_data="weights")
            unmap_weights(model)
            return Session(path, optimize=optimize)
    finally:
        while len(outputs) > count:
            outputs.pop()


def fixed_batch(model: ir.Model) -> int | None:
    return Signature(inputs=tuple(map(input_spec, model.graph.inputs))).fixed_batch


def run_probes(model: ir.Model, inputs: Sequence[Arrays]) -> list[Probe]:
    graph = model.graph
    names = [str(output.name) for output in graph.outputs]
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    readers = {
        str(value.name): ir.node("Shape", [value], outputs=[ir.val(f"{value.name}/probed_shape")])
        for value in values
        if value.name and _is_tensor(value)
    }
    graph.extend(readers.values())
    try:
        session = open_session(model, [n.outputs[0] for n in readers.values()], optimize=False)
    finally:
        graph.remove(list(readers.values()), safe=True)
    return [
        Probe(
            {name: results[name] for name in names},
            {name: tuple(results[f"{name}/probed_shape"].tolist()) for name in readers},
        )
        for results in map(session.run, inputs)
    ]


def _is_tensor(value: ir.Value) -> bool:
    if value.type is not None:
        return isinstance(value.type, ir.TensorType)
    return getattr(value.producer(), "op_type", None) not in _NOT_TENSORS


def relative_error(expected: Arrays, actual: Arrays) -> float:
    """The largest difference in any output, as a share of that output's largest magnitude."""
    worst = 0.0
    for name, reference in expected.items():
        result, finite = actual[name], np.isfinite(reference)
        if result.shape != reference.shape or (np.isfinite(result) != finite).any():
            return float("inf")
        if finite.any():
            wanted = reference[finite].astype(np.float64)
            scale = max(np.abs(wanted).max(), 1e-12)
            worst = max(worst, float(np.abs(result[finite] - wanted).max() / scale))
    return worst
