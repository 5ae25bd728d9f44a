"""Finding a vision transformer's blocks, and proving that its tokens can be merged.

Merging is sound where ``f(x[order]) = f(x)`` for every order that leaves the leading tokens in
place: after the first block's attention, each operator must treat every token alone, attend over
all of them, or read leading tokens only.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from pipeline.core.synthetic import synthetic_inputs
from pipeline.graph.edit import (
    attribute,
    constant,
    is_op,
    operand,
    optional_operand,
    produced_by,
    sole_reader,
)
from pipeline.graph.files import input_spec, tidy
from pipeline.graph.layout import indices, moved, only_moves
from pipeline.graph.operators import ELEMENTWISE, NORMS, has_options
from pipeline.graph.probe import Probe, run_probes
from pipeline.passes.optimize.rewrite import Decline

_NO_BLOCKS = "no blocks of fused attention over all the tokens were found"
_NEEDS_EVERY_TOKEN = "an output needs every token"


@dataclass(frozen=True)
class Block:
    attention: ir.Node
    """An Attention, or the Softmax that ``single_query`` leaves of one."""
    stream: ir.Value | None
    """The residual stream after the attention; None where only leading tokens go on."""


@dataclass(frozen=True)
class Place:
    axis: int
    """The token axis of three. A value flattened to rows keeps the axis that it had before."""
    block: int
    """The block whose stream the tokens last came through."""


@dataclass
class Encoder:
    probe: Probe
    tokens: int
    leading: int
    """The number of leading tokens, such as the class token, which are never merged."""
    blocks: list[Block]
    places: dict[ir.Value, Place] = field(default_factory=dict)
    """Every value that holds tokens, from the first block's stream on."""


def fused_attentions(graph: ir.Graph) -> list[ir.Node]:
    """Return the Attention nodes, and decline unless each of them treats all tokens alike."""
    attentions = [node for node in graph if is_op(node, "Attention")]
    if not attentions:
        raise Decline(_NO_BLOCKS)
    if any(_is_masked(node) for node in attentions):
        raise Decline("the attention has a mask or a relative position bias")
    if any(has_options(node) for node in attentions):
        raise Decline("the attention has grouped heads, a cache or other options")
    return attentions


def find_encoder(model: ir.Model) -> Encoder:
    graph, attentions = model.graph, fused_attentions(model.graph)
    specs = [input_spec(value) for value in graph.inputs]
    if any(type(size) is str for spec in specs for size in spec.shape[1:]):
        raise Decline("an input's size is not fixed, so neither is the number of tokens")
    tidy(model)
    shapes = {spec.name: tuple(map(int, spec.shape[1:])) for spec in specs}
    (probe,) = run_probes(model, [synthetic_inputs(specs, shapes, batch=1)])
    if (stream := _stream_after(attentions[0], probe)) is None:
        raise Decline(_NO_BLOCKS)
    tokens = probe.shape(stream)[1]
    encoder = Encoder(probe, tokens, _leading_tokens(stream, probe), [Block(attentions[0], stream)])
    follow_tokens(graph, encoder)
    if any(output in encoder.places for output in graph.outputs):
        raise Decline(_NEEDS_EVERY_TOKEN)
    return encoder


def follow_tokens(graph: ir.Graph, encoder: Encoder) -> None:
    """Follow the tokens from the first block, to find the others and each value that holds them."""
    encoder.places |= {block.stream: Place(1, 0) for block in encoder.blocks if block.stream}
    for node in graph:
        if any(value in encoder.places for value in _inputs(node)) and not is_op(node, "Shape"):
            _follow(node, encoder)


def _is_masked(attention: ir.Node) -> bool:
    return optional_operand(attention, 3) is not None or bool(attribute(attention, "is_causal"))


def _inputs(node: ir.Node) -> list[ir.Value | None]:
    """Return a node's inputs, with the values that its branches and loop bodies read."""
    bodies = (a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH)
    return [*node.inputs, *(value for body in bodies for inner in body for value in _inputs(inner))]


def _stream_after(attention: ir.Node, probe: Probe) -> ir.Value | None:
    """Return the residual sum that follows an attention, if it holds every token."""
    value = attention.outputs[0]
    while node := sole_reader(value):
        value = node.outputs[0]
        if is_op(node, "Add") and all(constant(term) is None for term in node.inputs):
            shape, keys = probe.shape(value), probe.shape(operand(attention, 1))
            return value if len(shape) == 3 and shape[:2] == keys[:2] else None
    return None


def _leading_tokens(stream: ir.Value, probe: Probe) -> int:
    """Count the tokens that were put in front of the patches."""
    shape, pending, seen = probe.shape(stream), [stream], set()
    while pending:
        node = pending.pop().producer()
        if node is None or node in seen:
            continue
        seen.add(node)
        if is_op(node, "Concat") and attribute(node, "axis") in (1, -2):
            *front, patches = (probe.shape(value)[1] for value in node.inputs if value is not None)
            if 0 < sum(front) < patches:
                return sum(front)
        elif is_op(node, *ELEMENTWISE, *NORMS):
            pending += [v for v in node.inputs if v is not None and probe.shape(v) == shape]
    raise Decline("there is no class token in front of the patches")


def _follow(node: ir.Node, encoder: Encoder) -> None:
    """Record where the node's outputs hold the tokens, if they still do."""
    places = [encoder.places.get(value) if value is not None else None for value in node.inputs]
    held = [place for place in places if place]
    if len({place.block for place in held}) > 1:
        raise Decline("a connection skips a block's attention and its residual sum")
    axis = _output_axis(node, [place.axis if place else None for place in places], encoder)
    if axis is None:
        return
    is_stream = node.outputs[0] is encoder.blocks[-1].stream
    block = len(encoder.blocks) - 1 if is_stream else held[0].block
    encoder.places |= dict.fromkeys(node.outputs, Place(axis, block))


def _output_axis(node: ir.Node, axes: list[int | None], encoder: Encoder) -> int | None:
    probe = encoder.probe
    if is_op(node, "Attention") and axes[0] in (1, None) and axes[1:3] == [1, 1]:
        encoder.blocks.append(Block(node, _stream_after(node, probe) if axes[0] else None))
        return axes[0]
    if is_op(node, "MatMul") and axes == [None, 2]:
        return 2
    if is_op(node, "Softmax") and axes == [2] and attribute(node, "axis", -1) in (-1, 2):
        encoder.blocks.append(Block(node, None))
        return 2
    if is_op(node, "MatMul") and axes == [2, 1] and produced_by(node.inputs[0], "Softmax"):
        return None
    if is_op(node, *ELEMENTWISE) and (axis := _shared_axis(node, axes, probe)) is not None:
        return axis
    if axes and axes[0] is not None and axes.count(None) == len(axes) - 1:
        if is_op(node, "Gather", "Slice") and only_moves(node):
            _require_leading(node, axes[0], encoder)
            return None
        if (axis := _moved_axis(node, axes[0], encoder)) is not None:
            return axis
    raise Decline(f"{_NEEDS_EVERY_TOKEN}, or its position: {node.op_type} reads them")


def _shared_axis(node: ir.Node, axes: list[int | None], probe: Probe) -> int | None:
    """Return the operands' token axis, or ``None`` if another operand varies along it."""
    axis, *others = {axis for axis in axes if axis is not None}
    rank = len(probe.shape(node.outputs[0]))
    from_end = axis - 3 if rank == 3 else -2
    for index, held in enumerate(axes):
        shape = probe.shape(operand(node, index))
        varies = len(shape) >= -from_end and shape[from_end] != 1
        if varies if held is None else len(shape) != rank:
            return None
    return None if others else axis


def _moved_axis(node: ir.Node, axis: int, encoder: Encoder) -> int | None:
    """Return the token axis after the node, or ``None`` unless it treats each token alone."""
    probe = encoder.probe
    before, after = probe.shape(operand(node, 0)), probe.shape(node.outputs[0])
    if is_op(node, "Transpose") and len(before) == 3:
        return list(attribute(node, "perm", (2, 1, 0))).index(axis)
    if axis == 2:
        return None
    last_axis = (-1, len(before) - 1)
    if is_op(node, "Reshape"):
        flattens = len(after) == 2 and len(before) == 3
        restores = len(after) == 3 and after[axis] == encoder.tokens
        alone = before[-1] == after[-1] and (flattens or restores)
    elif is_op(node, "MatMul", "Gemm"):
        alone = len(probe.shape(operand(node, 1))) == 2 and not attribute(node, "transA")
    elif is_op(node, "ReduceMean"):
        over = constant(optional_operand(node, 1))
        alone = over is not None and over.size == 1 and over.item() in last_axis
        alone &= len(after) == len(before)
    elif is_op(node, "Split"):
        alone = attribute(node, "axis", 0) in last_axis
    else:
        alone = is_op(node, *NORMS) and attribute(node, "axis", -1) in last_axis
    return axis if alone else None


def _require_leading(node: ir.Node, axis: int, encoder: Encoder) -> None:
    numbered = indices(operand(node, 0), encoder.probe)
    taken = moved(numbered, node.outputs, encoder.probe)
    if numbered.ndim != 3 or np.unravel_index(taken, numbered.shape)[axis].max() >= encoder.leading:
        raise Decline(f"{_NEEDS_EVERY_TOKEN}, or a patch at a fixed position")
