"""Turning a decoder's traced first step into a graph for every step, with Optimum's inputs.

With ``use_cache_branch``, the encoder's result is cut to no tokens, so that projecting it costs
nothing, and each cross-attention reads the cache instead. Unlike two whole branches under one If,
this holds every layer once and in the main graph, where the passes find it.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, ints, is_op, operand, replace
from pipeline.graph.files import tidy
from pipeline_runtime.batching import MASK
from pipeline_runtime.generation.rules import (
    ENCODED,
    PAST,
    PAST_LENGTH,
    PRESENT,
    USE_CACHE,
    is_cross,
)

_ALL = 2**31


def merge_steps(model: ir.Model) -> None:
    graph, builder = model.graph, Builder(model.graph[0])
    op, inputs = builder.op, {str(value.name): value for value in graph.inputs}
    pasts = [value for name, value in inputs.items() if name.startswith(PAST)]
    uses = {value: list(value.uses()) for value in (inputs[ENCODED], inputs[MASK], *pasts)}
    use_cache = ir.val(USE_CACHE, ir.DataType.BOOL, [1])
    filled = ir.val(PAST_LENGTH, ir.DataType.INT64, [1], const_value=ir.tensor(ints(_ALL)))
    graph.register_initializer(filled)

    # Optimum's cache for the first step is not empty, but holds a dummy.
    held = op("Min", op("Shape", pasts[0], start=2, end=3), filled)
    length = op("Where", use_cache, held, ints(0))
    new = {past: op("Slice", past, ints(0), length, ints(2)) for past in pasts}
    shape = op("Add", op("Shape", inputs["input_ids"]), op("Concat", ints(0), length, axis=0))
    new[inputs[MASK]] = op("Expand", np.int64(1), shape)
    fresh = op("Where", use_cache, ints(0), ints(_ALL))
    new[inputs[ENCODED]] = op("Slice", inputs[ENCODED], ints(0), fresh, ints(1))
    new[inputs[ENCODED]].shape = inputs[ENCODED].shape
    new[inputs[ENCODED]].type = inputs[ENCODED].type
    for old, value in new.items():
        for node, index in uses[old]:
            node.replace_input_with(index, value)
    graph.inputs.remove(inputs[MASK])

    own_values = pasts[1::2]
    for node in [node for node in graph if is_op(node, "Attention")]:
        if is_cross(str(operand(node, 1).name)):
            # Optimum pairs the caches' inputs and outputs by their order.
            after = graph.inputs.index(own_values.pop(0)) + 1
            graph.inputs[after:after] = _read_cache_instead(node, use_cache)
    graph.inputs.extend([use_cache, filled])
    for node in [node for node in graph if is_op(node, "Reshape")]:
        _spell_out_the_heads(node)
    # The cut result has another length than the input whose axis it was named after.
    for value in (x for node in graph for x in node.outputs if x.shape):
        value.shape = ir.Shape([None if "encoder" in str(x) else x for x in value.shape or ()])
    tidy(model)


def _spell_out_the_heads(reshape: ir.Node) -> None:
    """Replace a reshape's -1, which ONNX Runtime before 1.29 cannot infer for an empty tensor."""
    shape = [*(reshape.outputs[0].shape or ())]
    sizes = [size for size in shape[2:] if isinstance(size, int)]
    if len(shape) == 4 and len(sizes) == 2 and "encoder" in str(shape[1]):
        op = Builder(reshape).op
        leading = op("Shape", operand(reshape, 0), end=2)
        reshape.replace_input_with(1, op("Concat", leading, ints(*sizes), axis=0))


def _read_cache_instead(attention: ir.Node, use_cache: ir.Value) -> list[ir.Value]:
    """Make a cross-attention read the cache if ``use_cache``, and return the cache's inputs.

    Each branch has its own attention, since one that only chose the keys would copy them.
    """
    query, key, value, *mask = attention.inputs
    cached = []
    for present in filter(None, (key, value)):
        shape: list[Any] = [*(present.shape or ())]
        shape[2] = "encoder_past"
        name = PAST + str(present.name).removeprefix(PRESENT)
        cached.append(ir.val(name, present.dtype, shape))

    def branch(name: str, keys: list[ir.Value | None] | list[ir.Value]) -> ir.Graph:
        result = ir.val(f"{attention.name}/{name}", ir.DataType.FLOAT)
        inputs, attributes = [query, *keys, *mask], attention.attributes.values()
        node = ir.Node("", "Attention", inputs, attributes, outputs=[result])
        return ir.Graph([], [result], nodes=[node], name=name)

    branches: Any = {
        "then_branch": branch("cached", cached),
        "else_branch": branch("new", [key, value]),
    }
    replace(attention.outputs[0], Builder(attention).op("If", use_cache, **branches))
    return cached
