"""Pooling the silence that pads a recording to its encoder's fixed window.

Padding is the run of equal frames at the end. From a margin after the sound on, each ``pool``
tokens become their mean. Attention adds ``log pool`` to their scores, so that each counts as the
tokens it stands for. Only whole groups are pooled: of ``n`` tokens, ``g`` groups leave
``n - g (pool - 1)``. So the decoder works out ``g`` from the length of the encoder's result.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    ints,
    is_op,
    nodes_behind,
    operand,
    optional_operand,
    replace,
)
from pipeline.graph.files import input_spec, load_model, save_model, tidy
from pipeline.graph.probe import Probe, open_session, relative_error, run_probes
from pipeline.passes.optimize.rewrite import Decline
from pipeline.passes.reduce_tokens import ReduceTokensResult
from pipeline.passes.reduce_tokens.encoder import Block, Encoder, follow_tokens, fused_attentions
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.rules import ENCODED, ENCODER, MERGED_DECODER, is_cross

_MARGIN_SHARE = 1 / 60
_TOLERANCE = 1e-4


def pool_silence(graphs: dict[str, Path], pool: int, folder: Path) -> ReduceTokensResult:
    models = {name: load_model(graphs[name]) for name in (ENCODER, MERGED_DECODER)}
    try:
        tokens = _pool_encoder(models[ENCODER], pool)
        _weigh_encoded(models[MERGED_DECODER].graph, tokens, pool)
    except Decline as reason:
        return ReduceTokensResult(declined=str(reason))
    for name, model in models.items():
        tidy(model)
        save_model(model, folder / graphs[name].name)
    return ReduceTokensResult(tokens=tokens, pool=pool)


def _pool_encoder(model: ir.Model, pool: int) -> int:
    """Pool the silence in the encoder, and return how many tokens it had before."""
    graph, attentions = model.graph, fused_attentions(model.graph)
    features, shape = graph.inputs[0], input_spec(graph.inputs[0]).shape[1:]
    if len(graph.inputs) > 1 or any(type(size) is not int for size in shape):
        raise Decline("the encoder does not pad recordings to a fixed length")
    axis, clip = 1 + int(np.argmax(shape)), np.zeros((1, *map(int, shape)), np.float32)
    sound = np.moveaxis(clip, axis, 0)[: clip.shape[axis] // 4]
    sound[:] = np.random.default_rng(0).standard_normal(sound.shape)
    tidy(model)
    (probe,) = run_probes(model, [inputs := {str(features.name): clip}])
    embedded, stream = _before_and_after_positions(attentions[0], features, probe)
    _, tokens, width = probe.shape(stream)
    encoder = Encoder(probe, tokens, 0, [Block(attentions[0], stream)])
    follow_tokens(graph, encoder)
    if any(is_op(value.producer(), "Reshape") for value in encoder.places):
        raise Decline("the encoder spells out its number of tokens")
    if tokens < 4 * pool:
        raise Decline(f"{tokens} tokens are too few for groups of {pool}")

    whole = _embed_less(features, embedded, axis, clip.shape, tokens, pool)
    tidy(model)
    try:
        error = relative_error(probe.outputs, open_session(model, [], optimize=False).run(inputs))
    except PipelineError:
        error = np.inf
    if error > _TOLERANCE:
        raise Decline("equal frames of padding do not give equal tokens")

    uses = list(stream.uses())
    op = Builder(uses[0].node).op
    groups = op(
        "Reshape", op("Slice", stream, whole, ints(tokens), ints(1)), ints(0, -1, pool, width)
    )
    means = op("ReduceMean", groups, ints(2), keepdims=0)
    pooled = op("Concat", op("Slice", stream, ints(0), whole, ints(1)), means, axis=1)
    for node, index in uses:
        node.replace_input_with(index, pooled)
    mask = _log_sizes(Builder(attentions[0]), pooled, pooled, tokens, pool)
    for attention in attentions:
        _set_mask(attention, mask)
    for value in encoder.places:
        value.shape = None
    for output in (x for x in graph.outputs if x in encoder.places):
        output.shape = ir.Shape([input_spec(features).shape[0], "encoder_sequence", width])
    return tokens


def _before_and_after_positions(
    attention: ir.Node, features: ir.Value, probe: Probe
) -> tuple[ir.Value, ir.Value]:
    """Return the operand and the result of the Add that gives each token its position embedding."""
    tokens = probe.shape(operand(attention, 1))[1]
    for node in nodes_behind(attention.inputs, lambda _: True):
        for embedded, table in (node.inputs, node.inputs[::-1]) if is_op(node, "Add") else ():
            is_fixed = all(features not in x.inputs for x in nodes_behind([table], lambda _: True))
            if embedded and table and is_fixed and probe.shape(table)[-2:-1] == (tokens,):
                return embedded, node.outputs[0]
    raise Decline("no embedding of positions is added in front of the first attention")


def _embed_less(
    features: ir.Value,
    embedded: ir.Value,
    axis: int,
    shape: tuple[int, ...],
    tokens: int,
    pool: int,
) -> ir.Value:
    """Embed only one group of padding, whose first token then stands in for the others.

    That changes no result. Return how many tokens will not be pooled.
    """
    assert features.graph is not None
    uses, frames, op = list(features.uses()), shape[axis], Builder(features.graph[0]).op
    stride, others = frames // tokens, np.delete(np.arange(len(shape)), axis)
    last = op("Slice", features, ints(-1), ints(frames), ints(axis))
    change = op("ReduceMax", op("Abs", op("Sub", features, last)), others, keepdims=0)
    ends = op("Mul", op("Sign", change), np.arange(1, frames + 1, dtype=np.float32))
    end = op("Cast", op("ReduceMax", ends), to=ir.DataType.INT64)
    silent = op("Sub", ints(int(frames * (1 - _MARGIN_SHARE))), end)
    groups = op("Clip", op("Div", silent, ints(stride * pool)), np.int64(0), np.int64(tokens))
    whole = op("Sub", ints(tokens), op("Mul", groups, ints(pool)))
    seen = op("Min", op("Add", whole, ints(pool)), ints(tokens))
    cut = op("Slice", features, ints(0), op("Mul", seen, ints(stride)), ints(axis))
    for node, index in uses:
        node.replace_input_with(index, cut)
    for node in nodes_behind([embedded], lambda _: True):
        for value in node.outputs:
            value.shape = None

    op, places = Builder(embedded.consumers()[0]).op, np.arange(tokens, dtype=np.int64)
    sources = op("Max", op("Min", places, whole), op("Add", places - tokens, seen))
    restored = op("Gather", embedded, sources, axis=1)
    replace(embedded, restored, except_for=[(restored.producer(), 0)])  # type: ignore[list-item]
    return whole


def _weigh_encoded(decoder: ir.Graph, tokens: int, pool: int) -> None:
    inputs = {value.name: value for value in decoder.inputs}
    attentions = [
        node
        for node in decoder.all_nodes()
        if is_op(node, "Attention") and is_cross(str(operand(node, 1).name))
    ]
    if not attentions or any(optional_operand(node, 3) for node in attentions):
        raise Decline("the decoder's attention to the encoder is not fused, or has a mask")
    mask = _log_sizes(Builder(decoder[0]), inputs["input_ids"], inputs[ENCODED], tokens, pool)
    for attention in attentions:
        _set_mask(attention, mask)


def _log_sizes(
    builder: Builder, queries: ir.Value, keys: ir.Value, tokens: int, pool: int
) -> ir.Value:
    """Return the log sizes as ``[queries, keys]``: Attention does not broadcast over queries."""
    op = builder.op
    rows, length = (op("Shape", value, start=1, end=2) for value in (queries, keys))
    groups = op("Div", op("Sub", ints(tokens), length), ints(pool - 1))
    # A window that slides over zeros and then logarithms.
    table = np.repeat(np.array([0, np.log(pool)], np.float32), [tokens, tokens // pool])
    end = op("Add", groups, ints(tokens))
    row = op("Slice", table, op("Sub", end, length), end)
    return op("Expand", row, op("Concat", rows, length, axis=0))


def _set_mask(attention: ir.Node, mask: ir.Value) -> None:
    attention.resize_inputs(4)
    attention.replace_input_with(3, mask)
