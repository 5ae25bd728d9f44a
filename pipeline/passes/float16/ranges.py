"""The largest magnitude of every float32 tensor on real samples.

The graph itself reduces each tensor to one number, so memory stays that of a plain run.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.core.progress import track
from pipeline.data.batches import Data
from pipeline.graph.edit import Builder, attribute, constant, ints, is_op, operand
from pipeline.graph.files import tidy
from pipeline.graph.probe import fixed_batch, open_session
from pipeline_runtime.batching import Arrays, batch_size, repeat_to

# Other samples will reach further than the calibration ones.
LARGEST = float(np.finfo(np.float16).max) / 4
SMALLEST = float(np.finfo(np.float16).smallest_normal)


@dataclass(frozen=True)
class Ranges:
    peaks: dict[str, float]
    """The largest magnitude of each tensor, by name."""
    scores: dict[str, float]
    """A bound on ``q · k`` for each fused attention: the largest norms of q and k, multiplied."""


def model_inputs(model: ir.Model, data: Data) -> Iterator[Arrays]:
    fixed = fixed_batch(model) or 0
    return (repeat_to(b.arrays, max(fixed, batch_size(b.arrays))) for b in data)


def float_values(model: ir.Model) -> set[ir.Value]:
    """Return the float32 values. The runtime is asked, since rewrites leave values untyped."""
    graph = model.graph
    made = [value for node in graph for value in node.outputs if value.name]
    types = open_session(model, made, optimize=False).types
    given = (*graph.inputs, *graph.initializers.values())
    floats = {value for value in made if types[str(value.name)] == "tensor(float)"}
    return floats | {v for v in given if (v.const_value or v).dtype == ir.DataType.FLOAT}


def measure_ranges(model: ir.Model, floats: set[ir.Value], data: Data) -> Ranges:
    weights = {str(v.name): array for v in floats if (array := constant(v)) is not None}
    peaks = {n: float(max(w.max(initial=0), -w.min(initial=0))) for n, w in weights.items()}
    watched = model.clone()
    tensors, scores = _watch(watched, {str(v.name) for v in floats} - weights.keys())
    names = [str(value.name) for value in (*tensors.values(), *scores.values())]
    session, largest = open_session(watched, [], optimize=False), np.zeros(len(names))
    for inputs in (
        track(model_inputs(model, data), "Measuring ranges", data.batch_count) if names else ()
    ):
        largest = np.fmax(largest, list(session.run(inputs, names).values()))
    found = iter(largest.tolist())
    peaks |= {name: next(found) for name in tensors}
    return Ranges(peaks, {name: next(found) for name in scores})


def _watch(model: ir.Model, names: set[str]) -> tuple[dict[str, ir.Value], dict[str, ir.Value]]:
    """Add an output for each named tensor's peak, and for each attention's scores."""
    graph, tensors, scores = model.graph, dict[str, ir.Value](), dict[str, ir.Value]()
    nodes, end = list(graph), ir.node("Identity", [graph.outputs[0]])
    graph.append(end)
    # Each is reduced right after it is made, so that it can be freed.
    for following, made in zip(
        [*nodes, end], [graph.inputs, *(node.outputs for node in nodes)], strict=True
    ):
        builder = Builder(following)
        tensors |= {str(v.name): _peak(builder, v) for v in made if v.name in names}
        if is_op(following, "Attention") and operand(following, 0).name in names:
            lengths = (_longest_head(builder, following, index) for index in (0, 1))
            scores[str(following.name)] = builder.op("Mul", *lengths)
    graph.outputs.extend([*tensors.values(), *scores.values()])
    tidy(model)
    return tensors, scores


def _peak(builder: Builder, value: ir.Value) -> ir.Value:
    # Padded positions may hold NaN that the model never reads.
    sizes = builder.op("Where", builder.op("IsNaN", value), np.float32(0), builder.op("Abs", value))
    return builder.op("ReduceMax", builder.op("Reshape", sizes, ints(-1)), keepdims=0)


def _longest_head(builder: Builder, attention: ir.Node, index: int) -> ir.Value:
    rows = operand(attention, index)
    if heads := attribute(attention, ("q_num_heads", "kv_num_heads")[index]):
        rows = builder.op("Reshape", rows, ints(0, 0, heads, -1))
    return _peak(builder, builder.op("ReduceL2", rows, ints(-1)))
