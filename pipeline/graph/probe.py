"""Running a graph on synthetic inputs, to compare its outputs and to learn its shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.core.paging import page_out
from pipeline.core.synthetic import synthetic_inputs
from pipeline.graph.edit import holds_tensor
from pipeline.graph.files import raise_opset, tidy, with_temporary_file
from pipeline.graph.inputs import input_specs
from pipeline.graph.noise import with_fixed_noise
from pipeline.graph.stages import Stages, runs_in_stages
from pipeline.sessions import Settings, session_for
from pipeline.targets.base import DEFAULT_TARGET
from pipeline_runtime.batching import BOXES, LOGITS, Arrays
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.sessions.session import Session
from pipeline_runtime.signature import Signature

Shape = tuple[int, ...]

# From here on, onnxscript converts a model itself. Older ones go through onnx's converter.
_RECENT_OPSET = 18
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Probe:
    """The outputs of one run, and the shape that every value had in it."""

    outputs: Arrays
    shapes: dict[str, Shape]

    def shape(self, value: ir.Value) -> Shape:
        if value.const_value is not None:
            return tuple(value.const_value.shape.numpy())
        return self.shapes[str(value.name)]


def open_session(
    model: ir.Model,
    extra_outputs: Sequence[ir.Value],
    optimize: bool,
    provider: str | Settings = DEFAULT_TARGET,
) -> Session:
    """Open a session that can also return inner values, and whose random numbers repeat."""
    outputs = model.graph.outputs
    count = len(outputs)
    outputs.extend(value for value in extra_outputs if not value.is_graph_output())
    try:
        # It would fuse a convolution with the Add after it, and lose it as an output.
        skipped = ["ConvAddActivationFusion"] if extra_outputs else []
        options: Any = {"optimize": optimize, "skipped_optimizers": skipped}
        if runs_in_stages(model, provider):
            return session_for(with_fixed_noise(model), provider, engine=Stages, **options)
        return _open_saved(with_fixed_noise(model), provider, options)
    finally:
        while len(outputs) > count:
            outputs.pop()


def _open_saved(model: ir.Model, provider: str | Settings, options: dict[str, Any]) -> Session:
    def opened(path: Path) -> Session:
        ir.save(model, path, external_data="weights")
        page_out()
        return session_for(path, provider, **options)

    return with_temporary_file(opened)


def evaluate(model: ir.Model, values: Sequence[ir.Value], inputs: Arrays) -> list[np.ndarray]:
    """Compute inner values, running only the nodes that they need.

    ``inputs`` may hold more than those nodes read.
    """
    part = model.clone()
    graph, names = part.graph, [str(value.name) for value in values]
    by_name = {x.name: x for node in graph for x in node.outputs}
    graph.outputs[:] = [by_name[name] for name in dict.fromkeys(names)]
    tidy(part)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    session = open_session(part, [], optimize=False)
    results = session.run({name: x for name, x in inputs.items() if name in session.input_shapes})
    return [results[name] for name in names]


def fixed_batch(model: ir.Model) -> int | None:
    return Signature(inputs=input_specs(model.graph)).fixed_batch


def raised_copy(model: ir.Model, version: int) -> ir.Model | None:
    """Return the model at this opset or later, or ``None`` if it then fails or differs."""
    opset = model.opset_imports.get("", 0)
    if opset >= version:
        return model
    raised = model.clone()
    if not raise_opset(raised, version):
        return None
    try:
        return raised if opset >= _RECENT_OPSET or _agree(model, raised) else None
    except PipelineError:
        return None


def _agree(model: ir.Model, other: ir.Model) -> bool:
    """Tell whether two models agree at an odd size and an even one, so far as they take them."""
    before, after = (open_session(m, [], optimize=False) for m in (model, other))
    specs = input_specs(model.graph)
    for size in (33, 64):
        shapes = {
            s.name: tuple(1 if axis == s.batch_axis else size for axis in range(len(s.shape)))
            for s in specs
        }
        inputs = synthetic_inputs(specs, shapes, batch=1)
        try:
            expected = before.run(inputs)
        except PipelineError:
            continue
        if relative_error(expected, after.run(inputs)) > _TOLERANCE:
            return False
    return True


def run_probes(model: ir.Model, inputs: Sequence[Arrays]) -> list[Probe]:
    graph = model.graph
    names = [str(output.name) for output in graph.outputs]
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    readers = {
        str(value.name): ir.node("Shape", [value], outputs=[ir.val(f"{value.name}/probed_shape")])
        for value in values
        if value.name and holds_tensor(value)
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


def relative_error(expected: Arrays, actual: Arrays) -> float:
    """Return the largest difference in any output, as a share of that output's largest value."""
    worst, actual = 0.0, _in_query_order(expected, actual)
    for name, reference in expected.items():
        if reference.dtype == object:
            worst = max(worst, 0 if np.array_equal(reference, actual[name]) else np.inf)
            continue
        result, finite = actual[name], np.isfinite(reference)
        if result.shape != reference.shape or (np.isfinite(result) != finite).any():
            return float("inf")
        if finite.any():
            wanted = reference[finite].astype(np.float64)
            scale = max(np.abs(wanted).max(), 1e-12)
            worst = max(worst, float(np.abs(result[finite] - wanted).max() / scale))
    return worst


def _in_query_order(expected: Arrays, actual: Arrays) -> Arrays:
    """Reorder ``actual`` so that a detector's queries line up with the expected ones.

    A detector's queries are a set. RT-DETR sorts them by a score, so near ties change places.
    """
    names = [LOGITS, *(name for name in expected if name.endswith(BOXES))]
    shapes = [np.shape(side.get(name, ())) for side in (expected, actual) for name in names]
    if len(names) != 2 or shapes[1] != (*shapes[0][:2], 4) or shapes[:2] != shapes[2:]:
        return actual
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    rows = (np.nan_to_num(np.dstack([side[name] for name in names])) for side in (expected, actual))
    order = np.array([linear_sum_assignment(cdist(*x))[1] for x in zip(*rows, strict=True)])
    images = np.arange(len(order))[:, np.newaxis]
    return {k: x[images, order] if x.shape[:2] == order.shape else x for k, x in actual.items()}
