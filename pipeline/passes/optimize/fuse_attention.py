"""Write ``softmax(c · QKᵀ + mask) V`` as the standard Attention operator.

The operator takes Q, K and V as ``[batch, tokens, width]``, so the transposes that split them into
heads and join them again go away.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass, DeduplicateInitializersPass

from pipeline.graph.edit import (
    Builder,
    attribute,
    ints,
    is_op,
    operand,
    produced_by,
    replace,
    scalar,
    sole_reader,
)
from pipeline.graph.files import tidy
from pipeline.graph.layout import indices, moved, only_moves, paths_from, slices
from pipeline.graph.probe import Probe
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each

_HEADS_FIRST = (0, 2, 1, 3)
_HEADS_FIRST_TRANSPOSED = (0, 2, 3, 1)
_VERY_LOW = np.float32(-1e30)


@dataclass(frozen=True)
class _Projection:
    """Columns of a ``[batch, tokens, width]`` value, or of one with the tokens first."""

    source: ir.Value
    tokens_first: bool
    start: int
    width: int
    scale: float


def fuse_attention(model: ir.Model, probes: Probes) -> Outcome:
    softmaxes = (node for node in model.graph if is_op(node, "Softmax"))
    outcome = at_each(softmaxes, lambda softmax: _fuse(softmax, probes))
    # Layers share one mask, so it is prepared once.
    tidy(model)
    DeduplicateInitializersPass(size_limit=1)(model)
    CommonSubexpressionEliminationPass()(model)
    return outcome


def _fuse(softmax: ir.Node, probes: Probes) -> bool:
    scores, masks = _without_masks(operand(softmax, 0))
    if not (found := _scores_matmul(scores)) or len(probes[0].shape(scores)) != 4:
        return False
    matmul, scale = found
    if attribute(softmax, "axis", -1) not in (-1, 3):
        raise Decline("the softmax is not over the keys")
    mix = sole_reader(softmax.outputs[0], "MatMul")
    if mix is None or mix.inputs[0] is not softmax.outputs[0]:
        raise Decline("the attention weights are used for more than mixing the values")
    parts = (operand(matmul, 0), operand(matmul, 1), operand(mix, 1))
    if any(
        len(p.shape(part)) != 4 or p.shape(part)[:2] != p.shape(softmax.outputs[0])[:2]
        for p in probes
        for part in parts
    ):
        raise Decline("queries, keys and values differ in their batch or heads")
    query = _projection(parts[0], _HEADS_FIRST, probes)
    key = _projection(parts[1], _HEADS_FIRST_TRANSPOSED, probes)
    value = _projection(parts[2], _HEADS_FIRST, probes)
    scale *= query.scale * key.scale
    if value.scale != 1 or scale <= 0:
        raise Decline("the values are scaled, or the scores are negated")
    joined, tokens_first = _joined_heads(mix.outputs[0], probes)

    builder = Builder(mix)
    inputs = _columns(builder, [query, key, value], probes[0])
    if masks:
        inputs.append(_full_mask(builder, masks, inputs, scores, probes))
    heads = probes[0].shape(scores)[1]
    result = builder.op("Attention", *inputs, q_num_heads=heads, kv_num_heads=heads, scale=scale)
    if tokens_first:
        result = builder.op("Transpose", result, perm=[1, 0, 2])
    if len(probes[0].shape(joined)) == 2:
        result = builder.op("Reshape", result, ints(-1, value.width))
    replace(joined, result)
    return True


def _without_masks(value: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
    """Return the scores, and what is added to them: a mask, a position bias, or both."""
    if add := produced_by(value, "Add"):
        for index in (0, 1):
            scores, masks = _without_masks(operand(add, index))
            if _scores_matmul(scores):
                return scores, [*masks, operand(add, 1 - index)]
    return value, []


def _unscaled(value: ir.Value) -> tuple[ir.Value, float] | None:
    """Return ``(x, c)`` where the value is ``c · x``."""
    if node := produced_by(value, "Mul", "Div"):
        if factor := scalar(node.inputs[1]):
            return operand(node, 0), factor if is_op(node, "Mul") else 1 / factor
        if is_op(node, "Mul") and (factor := scalar(node.inputs[0])):
            return operand(node, 1), factor
    return None


def _scores_matmul(value: ir.Value) -> tuple[ir.Node, float] | None:
    scale = 1.0
    while found := _unscaled(value):
        value, scale = found[0], scale * found[1]
    matmul = produced_by(value, "MatMul")
    return (matmul, scale) if matmul else None


def _projection(heads: ir.Value, order: tuple[int, ...], probes: Probes) -> _Projection:
    """Return the earliest value of which ``heads`` is only a rearrangement."""
    value, scale, best = heads, 1.0, None
    path: list[ir.Value] = []
    while True:
        node = value.producer()
        if found := _unscaled(value):
            value, scale = found[0], scale * found[1]
        elif node is not None and only_moves(node) and not _cuts_a_length(node, probes):
            path, value = [value, *path], operand(node, 0)
        else:
            break
        for tokens_first in (False, True):
            spans = {_span(value, tokens_first, path, order, probe) for probe in probes}
            if len(spans) == 1 and (span := spans.pop()):
                best = _Projection(value, tokens_first, *span, scale)
                break
    if best is None:
        raise Decline("the heads are not a plain split of a projection's columns")
    return best


def _cuts_a_length(node: ir.Node, probes: Probes) -> bool:
    """Tell whether a node slices an axis whose length varies.

    A window on a dynamic axis may hold all of it in the probes, and a part in other runs.
    """
    axes = [axis for axis, _ in slices(node)] if is_op(node, "Slice") else []
    return any(len({probe.shape(operand(node, 0))[axis] for probe in probes}) > 1 for axis in axes)


def _span(
    source: ir.Value, tokens_first: bool, path: list[ir.Value], order: tuple[int, ...], probe: Probe
) -> tuple[int, int] | None:
    """Return the first column and the width of ``source`` that ``path`` splits into heads."""
    if len(probe.shape(source)) != 3:
        return None
    numbered = indices(source, probe)
    heads = moved(numbered, path, probe)
    if heads.ndim != 4:
        return None
    rows = heads.transpose(np.argsort(order))
    rows = rows.reshape(*rows.shape[:2], -1)
    start, width = int(rows.flat[0]), rows.shape[2]
    expected = (numbered.swapaxes(0, 1) if tokens_first else numbered)[..., start : start + width]
    return (start, width) if np.array_equal(rows, expected) else None


def _joined_heads(mixed: ir.Value, probes: Probes) -> tuple[ir.Value, bool]:
    """Return the value that joins the heads again, and whether its tokens come first."""

    def is_joined(path: list[ir.Value], tokens_first: bool, probe: Probe) -> bool:
        numbered = indices(mixed, probe)
        rows = numbered.transpose((2, 0, 1, 3) if tokens_first else _HEADS_FIRST)
        rows = rows.reshape(*rows.shape[:2], -1)
        actual = moved(numbered, path, probe)
        return np.array_equal(actual, rows if actual.ndim == 3 else np.concatenate(rows))

    for path in paths_from(mixed):
        for tokens_first in (False, True):
            if all(is_joined(path, tokens_first, probe) for probe in probes):
                return path[-1], tokens_first
    raise Decline("the heads are not joined side by side afterwards")


def _columns(builder: Builder, parts: list[_Projection], probe: Probe) -> list[ir.Value]:
    """Return Q, K and V as ``[batch, tokens, width]``, with one Split for each shared source."""
    pieces = {}
    for source, tokens_first in dict.fromkeys((p.source, p.tokens_first) for p in parts):
        spans = {(p.start, p.start + p.width) for p in parts if p.source is source}
        edges = sorted({0, probe.shape(source)[2], *(edge for span in spans for edge in span)})
        split = builder.split(source, np.diff(edges).tolist()) if len(edges) > 2 else [source]
        for start, piece in zip(edges, split, strict=False):
            if tokens_first:
                piece = builder.op("Transpose", piece, perm=[1, 0, 2])
            pieces[source, tokens_first, start] = piece
    return [pieces[part.source, part.tokens_first, part.start] for part in parts]


def _full_mask(
    builder: Builder,
    masks: list[ir.Value],
    inputs: list[ir.Value],
    scores: ir.Value,
    probes: Probes,
) -> ir.Value:
    """Add the masks up, and expand the sum over queries and keys.

    The operator broadcasts a mask over batch and heads, but not over queries or keys.
    """
    # The operator returns zeros for a row masked with the lowest float; softmax gives the mean.
    # Each is raised before the sum, so that a key hidden twice stays below one hidden once.
    raised = [builder.op("Max", mask, _VERY_LOW) for mask in masks]
    mask = builder.op("Sum", *raised) if len(raised) > 1 else raised[0]
    if all(probe.shape(masks[0])[-2:] == probe.shape(scores)[-2:] for probe in probes):
        return mask
    lengths = [builder.op("Shape", value, start=1, end=2) for value in inputs[:2]]
    return builder.op("Expand", mask, builder.op("Concat", *lengths, axis=0))
