"""Make a language model's step one that a GPU can replay: no shape depends on the text's length.

Each attention becomes a GroupQueryAttention that writes into a shared cache. It is given no mask,
only the sum of ``attention_mask``, so that input may be as long as the cache, with zeros for the
tokens to come. The operator rotates the queries and keys itself, from a table. The output
``next_token`` is the best of the logits, so that greedy decoding need not copy those.

The operator expects padding after a sample's tokens. So the real tokens of a step are moved to the
front, in their order, and the logits are read from where the last token went.
"""

from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    RUNTIME_DOMAIN,
    Builder,
    attribute,
    constant,
    ints,
    is_op,
    nodes_behind,
    operand,
    produced_by,
    readers,
    replace,
)
from pipeline.graph.files import tidy
from pipeline.graph.operators import ELEMENTWISE
from pipeline.graph.probe import evaluate, open_session, relative_error
from pipeline.passes.optimize.heads import (
    cached_attentions,
    group_options,
    replace_attention,
    tokens_first,
)
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each
from pipeline_runtime.batching import MASK, Arrays
from pipeline_runtime.generation.decoder import Decoding
from pipeline_runtime.generation.rules import ENCODED, NEXT_TOKEN, SHARES_CACHE, is_cache
from pipeline_runtime.sessions.session import Session

_IDS, _POSITIONS = "input_ids", "position_ids"
_BY_POSITION = (*ELEMENTWISE, "Cos", "Sin", "Unsqueeze", "Slice", "Concat")
_ROTARY_MULTIPLE = 16
_HIDDEN = -1e29
# More than any count of tokens.
_FAR = np.int64(2**30)
# The padding before each sample, and the length after each step.
_CHECKS = (((0, 2, 3), (5, 6, 7)), ((0,), (6, 9, 10, 16)))


def device_cache(model: ir.Model, probes: Probes, positions: int) -> Outcome:
    """Rewrite a decoder for texts of up to ``positions`` tokens."""
    names = {value.name for value in model.graph.inputs}
    is_language_model = names >= {_IDS, MASK} and ENCODED not in names
    sites = [model] if is_language_model and cached_attentions(model.graph) else []
    return at_each(sites, lambda _: _rewrite(model, probes, positions))


def _rewrite(model: ir.Model, probes: Probes, positions: int) -> None:
    graph, sites = model.graph, cached_attentions(model.graph)
    inputs = {str(value.name): value for value in graph.inputs}
    options = {node: group_options(node, probes) for node in sites}
    if 2 * len(sites) != sum(map(is_cache, inputs)):
        raise Decline("it carries more than attention's keys and values")
    if not _are_causal(model, [operand(node, 3) for node in sites], positions):
        raise Decline("a mask has a window or a bias")
    if not (last_rows := [node for node in graph if _takes_last_row(node, probes)]):
        raise Decline("it does not give the logits of the last token alone")

    builder = Builder(graph[0])
    op, mask = builder.op, inputs[MASK]
    count = op("ReduceSum", op("Cast", mask, to=ir.DataType.INT32), ints(1), keepdims=0)
    total = op("Cast", op("Squeeze", op("Shape", mask, start=1)), to=ir.DataType.INT32)
    lengths = [op("Sub", count, np.int32(1)), total]

    @cache
    def tables(*angles: ir.Value) -> list[ir.Value]:
        found = evaluate(model, angles, _step(model, positions, positions))
        return [builder.constant(table[0], "rotary") for table in found]

    for node in sites:
        own, parts = Builder(node), [operand(node, index) for index in range(3)]
        rotary: list[ir.Value] = []
        if turns := _shared_rotation(node, probes):
            parts[:2] = (operand(turn, 0) for turn in turns)
            rotary = tables(operand(turns[0], 1), operand(turns[0], 2))
            is_interleaved = attribute(turns[0], "interleaved", 0)
            options[node] |= {"do_rotary": 1, "rotary_interleaved": is_interleaved}
        packed = _packed([tokens_first(own, part, probes) for part in parts])
        given = [*packed, *node.inputs[4:6], *lengths, *rotary]
        fused = own.node("GroupQueryAttention", given, 3, RUNTIME_DOMAIN, **options[node])
        replace_attention(node, fused, probes)
    tidy(model)
    _move_padding_back(graph, inputs, last_rows)
    _add_next_token(graph)
    model.metadata_props[SHARES_CACHE] = "true"


def _step(model: ir.Model, new: int, total: int) -> Arrays:
    """Return the inputs of a step of one sample, with an empty cache."""
    places = np.arange(total - new, total)[np.newaxis]
    arrays = {_IDS: np.zeros_like(places), MASK: np.ones((1, total), np.int64), _POSITIONS: places}
    for value in (x for x in model.graph.inputs if is_cache(str(x.name))):
        sizes = [size if isinstance(size, int) else 0 for size in value.shape or ()]
        arrays[str(value.name)] = np.zeros((1, *sizes[1:]), np.float32)
    return arrays


def _are_causal(model: ir.Model, masks: list[ir.Value], positions: int) -> bool:
    """Tell whether the last two tokens of the longest text see exactly those before them."""
    is_shown = np.tri(2, positions, positions - 2, dtype=bool)
    found = evaluate(model, masks, _step(model, 2, positions))
    return all(np.where(is_shown, x == 0, x < _HIDDEN).all() for x in found)


def _takes_last_row(node: ir.Node, probes: Probes) -> bool:
    if not is_op(node, "Gather") or attribute(node, "axis") != -2:
        return False
    is_last = np.array_equal(np.asarray(constant(node.inputs[1])), [-1])
    return is_last and len(probes[0].shape(operand(node, 0))) == 3


def _shared_rotation(attention: ir.Node, probes: Probes) -> list[ir.Node]:
    """Return the rotations of the queries and keys, if a table by position can replace them."""
    query, key = (produced_by(attention.inputs[i], "RotaryEmbedding") for i in (0, 1))
    if not (query and key and query.inputs[1:] == key.inputs[1:] and len(query.inputs) == 3):
        return []
    nodes = nodes_behind(query.inputs[1:], lambda node: True)
    given = {x.name for node in nodes for x in node.inputs if x and x.is_graph_input()}
    widths = probes[0].shape(operand(query, 0))[-1], 2 * probes[0].shape(operand(query, 1))[-1]
    is_by_position = given == {_POSITIONS} and all(is_op(node, *_BY_POSITION) for node in nodes)
    is_fit = not any(width % _ROTARY_MULTIPLE for width in widths)
    return [query, key] if is_by_position and is_fit else []


def _packed(parts: list[ir.Value]) -> list[Any]:
    """Return the queries, keys and values as one input where they are the parts of one."""
    split = produced_by(parts[0], "Split")
    is_whole = split and [*split.outputs] == parts and attribute(split, "axis") in (-1, 2)
    return [split.inputs[0], None, None] if split and is_whole else parts


def _move_padding_back(graph: ir.Graph, inputs: dict[str, ir.Value], last: list[ir.Node]) -> None:
    ids, places = inputs[_IDS], inputs.get(_POSITIONS)
    if places and not readers(places):
        # An input that is ignored would let a caller believe that it counts.
        places.replace_all_uses_with(ids)
        graph.inputs.remove(places)
    uses = {x: [*x.uses()] for x in (ids, places) if x and x.is_graph_input()}
    builder = Builder(graph[0])
    op, count = builder.op, builder.op("Shape", ids, start=1)
    total = op("Shape", inputs[MASK], start=1)
    real = op("Slice", inputs[MASK], op("Sub", total, count), total, ints(1))
    # Under a mask that is as long as the cache this is ones and then zeros, so nothing moves.
    ranks = op(
        "Sub", op("CumSum", op("Add", real, np.int64(1)), np.int64(1)), op("Mul", real, _FAR)
    )
    order = builder.node("TopK", [ranks, count], 2, largest=0).outputs[1]
    for value, own in uses.items():
        moved = op("GatherElements", value, order, axis=1)
        for node, index in (use for use in own if not is_op(use.node, "Shape")):
            node.replace_input_with(index, moved)
    end = op("Unsqueeze", builder.node("TopK", [order, ints(1)], 2).outputs[1], ints(2))
    for node in (node for node in last if node.graph is graph):
        replace(node.outputs[0], Builder(node).op("GatherND", node.inputs[0], end, batch_dims=1))


def _add_next_token(graph: ir.Graph) -> None:
    logits = graph.outputs[0]
    result = ir.val(NEXT_TOKEN, ir.DataType.INT64, [*(logits.shape or ())][:2])
    graph.append(ir.node("ArgMax", [logits], {"axis": -1, "keepdims": 0}, outputs=[result]))
    graph.outputs.append(result)


def decoding_error(before: ir.Model, after: ir.Model, positions: int) -> float:
    """Compare two decoders step by step, since their caches are laid out differently."""
    sessions = [open_session(model, [], optimize=False) for model in (before, after)]
    vocabulary, worst = [*(before.graph.outputs[0].shape or ())][-1], 0.0
    assert isinstance(vocabulary, int)
    for paddings, wanted in _CHECKS:
        ends = sorted({min(end, positions) for end in wanted})
        tokens = np.random.default_rng(0).integers(vocabulary, size=(len(paddings), ends[-1]))
        decodings = [Decoding(session, len(paddings), ends[-1], {}) for session in sessions]
        for decoding in decodings:
            decoding.mask[:] = np.arange(ends[-1]) >= np.array(paddings)[:, np.newaxis]
        for end in ends:
            logits = [{"": x.step(tokens[:, x.length : end])} for x in decodings]
            worst = max(worst, relative_error(*logits))
    return max(worst, _error_under_a_long_mask(sessions[1], positions))


def _error_under_a_long_mask(session: Session, positions: int) -> float:
    """Compare a step with its form in a replay, where the mask is as long as the cache."""
    decoding = Decoding(session, 1, 3, {})
    decoding.step(np.array([[1, 2]]))
    inputs, results = decoding.inputs(np.array([[3]])), []
    for length in (3, positions):
        longer = {MASK: np.pad(inputs[MASK], [(0, 0), (0, length - 3)])}
        for name in filter(is_cache, inputs):
            longer[name] = np.pad(inputs[name], [(0, 0), (0, 0), (0, length - 2), (0, 0)])
        results.append(session.run(inputs | longer, ["logits"]))
    return relative_error(*results)
