"""Switching nodes to float16, with one Cast wherever a tensor crosses between precisions."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Use, attribute, constant, is_op, operand, produced_by, replace
from pipeline.passes.float16.operators import branch_nodes, data_inputs
from pipeline.passes.float16.ranges import LARGEST, Ranges
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.rules import is_cache, present_of

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


def convert(graph: ir.Graph, nodes: Sequence[ir.Node], floats: set[ir.Value]) -> None:
    chosen, halved = set(nodes), cache(partial(_halved, graph))
    for node in nodes:
        if is_op(node, "Cast"):
            node.attributes["to"] = ir.AttrInt64("to", _HALF)
        for reader in (node, *branch_nodes(node)):
            for index, value in data_inputs(reader):
                if value in floats and value.producer() not in chosen:
                    reader.replace_input_with(index, halved(value))
        for inner in branch_nodes(node):
            chosen.add(inner)
            inner.outputs[0].type = ir.TensorType(_HALF)
    for node in nodes:
        for value in filter(floats.__contains__, node.outputs):
            # Shape reads either precision.
            readers = [u for u in value.uses() if u.node in chosen or is_op(u.node, "Shape")]
            if value.is_graph_output() or len(readers) < len(value.uses()):
                _single_for_others(graph, value, readers)
            value.type = ir.TensorType(_HALF)


def half_caches(graph: ir.Graph) -> list[ir.Value]:
    """Return the inputs and outputs of the parts of a cache that are computed in float16."""
    outputs, found = {value.name: value for value in graph.outputs}, []
    for past in (value for value in graph.inputs if is_cache(str(value.name))):
        present = outputs.get(present_of(str(past.name)))
        if (cast := produced_by(present, "Cast")) and operand(cast, 0).dtype == _HALF:
            found += [past, cast.outputs[0]]
    return found


def convert_ends(graph: ir.Graph, ends: Sequence[ir.Value], ranges: Ranges) -> None:
    """Make those of these inputs and outputs float16 that are float32."""
    inputs = [value for value in graph.inputs if value in ends and value.dtype == _SINGLE]
    outputs = [value for value in graph.outputs if value in ends and value.dtype == _SINGLE]
    for value in (*inputs, *outputs):
        if (peak := ranges.peaks[str(value.name)]) > LARGEST:
            raise PipelineError(
                f"passes.float16.keep_io_types: {value.name!r} reaches {peak:.3g}, which is too "
                "near float16's largest value. Keep the types."
            )
    for value in outputs:
        if (cast := produced_by(value, "Cast")) and operand(cast, 0).dtype == _HALF:
            half = operand(cast, 0)
        else:
            half = _cast(graph, value, _HALF)
        graph.outputs[graph.outputs.index(value)] = half
        half.name, half.shape, value.name = value.name, value.shape, f"{value.name}_fp32"
    for value in inputs:
        casts = [n for n in value.consumers() if is_op(n, "Cast") and attribute(n, "to") == _HALF]
        _single_for_others(graph, value, [u for n in casts for u in n.outputs[0].uses()])
        value.type = ir.TensorType(_HALF)


def _halved(graph: ir.Graph, value: ir.Value) -> ir.Value:
    if (array := constant(value)) is None:
        return _cast(graph, value, _HALF)
    name = f"{value.name}_fp16"
    # Converted as it is saved, so that a large model is never in memory twice.
    tensor = ir.LazyTensor(
        lambda: ir.tensor(array.astype(np.float16)), _HALF, ir.Shape(array.shape), name=name
    )
    half = ir.val(name, _HALF, array.shape, const_value=tensor)
    graph.register_initializer(half)
    return half


def _cast(graph: ir.Graph, value: ir.Value, to: ir.DataType) -> ir.Value:
    node = ir.node("Cast", [value], {"to": to})
    graph.append(node)
    node.outputs[0].type, node.outputs[0].shape = ir.TensorType(to), value.shape
    return node.outputs[0]


def _single_for_others(graph: ir.Graph, value: ir.Value, direct: Sequence[Use]) -> None:
    """Make all but the ``direct`` uses read the value through a Cast to float32."""
    cast = _cast(graph, value, _SINGLE)
    replace(value, cast, [*direct, *(use for use in value.uses() if use.node is cast.producer())])
