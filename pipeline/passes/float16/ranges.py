"""The largest magnitude of every float32 tensor on real samples.

The graph itself reduces each tensor to one number, so memory stays that of a plain run.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import onnx_ir as ir

from pipeline.core.progress import track
from pipeline.data.batches import Data
from pipeline.graph.constants import is_known
from pipeline.graph.edit import Builder, attribute, constant, ints, is_op, operand
from pipeline.graph.files import tidy
from pipeline.graph.probe import fixed_batch, open_session
from pipeline.passes.float16.operators import branch_nodes, is_fused_attention
from pipeline.sessions import calibrating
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
    fixed, names = fixed_batch(model) or 0, {value.name for value in model.graph.inputs}
    for batch in data:
        arrays = {name: array for name, array in batch.arrays.items() if name in names}
        yield repeat_to(arrays, max(fixed, batch_size(arrays)))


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
    others = {v for v in floats if v.name not in weights}
    known = set(filter(is_known, others))
    # A restored weight is measured once, and the steps towards it not at all.
    restored = {v for v in known if not known.issuperset(x.outputs[0] for x in v.consumers())}
    restored |= known.intersection(model.graph.outputs)
    once = _measured(model, restored, islice(model_inputs(model, data), 1), is_constant=True)
    batches = track(model_inputs(model, data), "Measuring ranges", data.batch_count)
    found = _measured(model, others - known, batches)
    return Ranges(peaks | once.peaks | found.peaks, found.scores)


def _measured(
    model: ir.Model, values: set[ir.Value], batches: Iterable[Arrays], is_constant: bool = False
) -> Ranges:
    if not values:
        return Ranges({}, {})
    watched = model.clone()
    tensors, scores = _watch(watched, {str(value.name) for value in values})
    outputs = [*tensors.values(), *scores.values()]
    if is_constant:
        watched.graph.outputs[:] = outputs
        tidy(watched)
    names = [str(value.name) for value in outputs]
    session, largest = open_session(watched, [], False, calibrating()), np.zeros(len(names))
    for inputs in batches:
        largest = np.fmax(largest, list(session.run(inputs, names).values()))
    found = iter(largest.tolist())
    return Ranges({name: next(found) for name in tensors}, {name: next(found) for name in scores})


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
        elif is_fused_attention(following) and operand(following, 0).name in names:
            scores[str(following.name)] = _fused_scores(builder, following)
        elif (inner := branch_nodes(following)) and operand(inner[0], 0).name in names:
            keys = builder.op("Max", *(_longest_head(builder, node, 1) for node in inner))
            scores[str(following.name)] = builder.op(
                "Mul", _longest_head(builder, inner[0], 0), keys
            )
    graph.outputs.extend([*tensors.values(), *scores.values()])
    tidy(model)
    return tensors, scores


def _peak(builder: Builder, value: ir.Value) -> ir.Value:
    # Padded positions may hold NaN that the model never reads.
    sizes = builder.op("Where", builder.op("IsNaN", value), np.float32(0), builder.op("Abs", value))
    return builder.op("ReduceMax", builder.op("Reshape", sizes, ints(-1)), keepdims=0)


def _longest_head(builder: Builder, attention: ir.Node, index: int) -> ir.Value:
    heads = attribute(attention, ("q_num_heads", "kv_num_heads")[index])
    return _longest(builder, operand(attention, index), heads)


def _longest(builder: Builder, rows: ir.Value, heads: int | None) -> ir.Value:
    if heads:
        rows = builder.op("Reshape", rows, ints(0, 0, heads, -1))
    return _peak(builder, builder.op("ReduceL2", rows, ints(-1)))


def _fused_scores(builder: Builder, attention: ir.Node) -> ir.Value:
    """Bound the scaled scores, which are what the runtime's own kernels keep in float16.

    The bound also covers a projection inside the operator, which no tensor shows.
    """
    op, heads = builder.op, attribute(attention, "num_heads")
    parts, values = [operand(attention, 0), operand(attention, 1)], []
    if attention.op_type == "Attention":
        projected = op("Add", op("MatMul", *parts), operand(attention, 2))
        thirds = op("Reshape", projected, ints(0, 0, 3, -1))
        parts = [op("Gather", thirds, np.int64(index), axis=2) for index in (0, 1)]
        values = [_peak(builder, projected)]
    product = op("Mul", *(_longest(builder, part, heads) for part in parts))
    return op("Max", op("Mul", product, np.float32(attribute(attention, "scale", 1))), *values)
