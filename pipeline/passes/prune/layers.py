"""Finding the layers whose inner channels can be removed, and removing them.

Such a layer leads from projections to one last projection, through operators that keep channels
apart: an MLP, gated or not, or an attention, which keeps its heads apart.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    Builder,
    attribute,
    constant,
    ints,
    is_op,
    operand,
    optional_operand,
    sole_reader,
)
from pipeline.graph.linear import Linear, build_linear, find_linears
from pipeline.graph.operators import ELEMENTWISE, has_options
from pipeline.graph.probe import Probe


@dataclass(eq=False)
class Layer:
    last: Linear
    projections: list[Linear] = field(default_factory=list)
    """The first projections. A merged one is listed once for each part that the layer reads."""
    starts: dict[ir.Value, set[int]] = field(default_factory=dict)
    """The values on the way, with the columns at which each holds the layer's channels."""
    nodes: set[ir.Node] = field(default_factory=set)
    attention: ir.Node | None = None
    is_residual: bool = False
    """Whether its result is only added to a stream of that shape, so that all of it can go."""

    @property
    def width(self) -> int:
        return len(self.last.weight)

    @property
    def units(self) -> int:
        """The number of its heads or neurons."""
        return attribute(self.attention, "q_num_heads") if self.attention else self.width


def find_layers(graph: ir.Graph, probe: Probe) -> list[Layer]:
    linears = {x.output: x for x in find_linears(graph) if _has_own_weight(x)}
    layers, taken = [], set[ir.Node]()
    for last in linears.values():
        layer = Layer(last)
        if not (_trace(layer, last.input, 0, linears, probe) and _is_closed(layer)):
            continue
        # In a chain of plain layers, a matrix would be cut on both of its sides.
        if layer.nodes and not any(x.node in taken for x in layer.projections):
            layer.is_residual = _is_residual(last, probe)
            layers.append(layer)
            taken.add(last.node)
    return layers


def _has_own_weight(linear: Linear) -> bool:
    return all(len(x.uses()) == 1 for x in (operand(linear.node, 1), linear.weight_source))


def _trace(
    layer: Layer, value: ir.Value, start: int, linears: Mapping[ir.Value, Linear], probe: Probe
) -> bool:
    """Follow the channels back from ``value``, and return whether all come from projections."""
    if start in (starts := layer.starts.setdefault(value, set())):
        return True
    starts.add(start)
    if value in linears:
        layer.projections.append(linears[value])
        return True
    if (node := value.producer()) is None:
        return False
    layer.nodes.add(node)
    if is_op(node, "Split") and attribute(node, "axis", 0) in (-1, len(probe.shape(value)) - 1):
        start += sum(probe.shape(part)[-1] for part in node.outputs[: value.index()])
        return _trace(layer, operand(node, 0), start, linears, probe)
    sources = _channel_sources(node, probe)
    if is_op(node, "Attention") and sources:
        if layer.attention or start or probe.shape(value)[-1] != layer.width:
            return False
        layer.attention = node
    return bool(sources) and all(_trace(layer, x, start, linears, probe) for x in sources)


def _channel_sources(node: ir.Node, probe: Probe) -> list[ir.Value]:
    """Return the inputs whose channels become the result's, or none if the node mixes them."""
    inputs, after = [x for x in node.inputs if x], probe.shape(node.outputs[0])
    if is_op(node, *ELEMENTWISE, "Clip", "HardSigmoid", "Elu", "Softplus", "Mish"):
        return [x for x in inputs if probe.shape(x)[-1:] not in ((), (1,))]
    if not inputs or not after or (before := probe.shape(inputs[0]))[-1:] != after[-1:]:
        return []
    if is_op(node, "Attention"):
        is_even = all(probe.shape(x)[2:] == after[-1:] for x in inputs[:3])
        return inputs[:3] if is_even and not has_options(node) else []
    last = len(before) - 1
    moves_rows = (
        (is_op(node, "Gather") and attribute(node, "axis", 0) not in (-1, last))
        or (is_op(node, "Transpose") and attribute(node, "perm", (0,))[-1] == last)
        or (is_op(node, "Reshape") and constant(inputs[1]) is not None)
        or is_op(node, "Flatten")
    )
    return inputs[:1] if moves_rows else []


def _is_closed(layer: Layer) -> bool:
    """Tell whether nothing else reads the channels, or their number."""
    inside = {*layer.nodes, layer.last.node}
    for linear in layer.projections:
        if linear.output is not linear.node.outputs[0] and len(linear.node.outputs[0].uses()) > 1:
            return False
    for value in layer.starts:
        others = (node for node in value.consumers() if node not in inside)
        if value.is_graph_output() or not all(map(_reads_leading_sizes, others)):
            return False
    return True


def _reads_leading_sizes(node: ir.Node) -> bool:
    is_for_mask = any(is_op(x, "Attention") for x in operand(node, 0).consumers())
    return is_op(node, "Shape") and is_for_mask and attribute(node, "end") in (1, 2)


def _is_residual(last: Linear, probe: Probe) -> bool:
    add = sole_reader(last.output, "Add")
    if not add or any(len(x.uses()) > 1 for x in (last.output, last.node.outputs[0])):
        return False
    stream = operand(add, int(add.inputs[0] is last.output))
    ends_layer = stream.producer() and constant(stream) is None
    return bool(ends_layer or stream.is_graph_input()) and probe.shape(stream) == probe.shape(
        last.output
    )


@dataclass(frozen=True)
class Cut:
    kept: np.ndarray
    """The channels that stay, in order."""
    weight: np.ndarray
    bias: np.ndarray
    """With ``weight``, the last projection for those channels."""


def cut_layers(cuts: Mapping[Layer, Cut], probe: Probe) -> None:
    """Leave each layer only its kept channels. The graph then needs tidying."""
    masks: dict[ir.Value, np.ndarray] = {}
    for layer, cut in cuts.items():
        gone = np.setdiff1d(np.arange(layer.width), cut.kept)
        for value, starts in layer.starts.items() if len(cut.kept) else ():
            mask = masks.setdefault(value, np.ones(probe.shape(value)[-1], bool))
            mask[np.add.outer([*starts], gone)] = False
        if layer.attention and len(cut.kept):
            _keep_heads(layer, layer.attention, cut.kept, probe)
    for node in dict.fromkeys(node for value in masks if (node := value.producer())):
        _resize(node, masks, probe)
    for value in masks:
        value.shape = None
    for layer, cut in cuts.items():
        if len(cut.kept):
            _rebuild(layer.last, cut.weight, cut.bias)
        else:
            bias = Builder(layer.last.node).constant(cut.bias, f"{layer.last.name}.bias")
            layer.last.output.replace_all_uses_with(bias)
    for value, linear in {x.output: x for layer in cuts for x in layer.projections}.items():
        if value in masks:
            _rebuild(linear, linear.weight[:, masks[value]], linear.bias[masks[value]])


def _keep_heads(layer: Layer, attention: ir.Node, kept: np.ndarray, probe: Probe) -> None:
    heads = np.unique(kept // (layer.width // layer.units))
    mask = optional_operand(attention, 3)
    if mask is not None and probe.shape(mask)[-3:-2] not in ((), (1,)):
        attention.replace_input_with(3, Builder(attention).op("Gather", mask, heads, axis=-3))
    for name in ("q_num_heads", "kv_num_heads"):
        attention.attributes.add(ir.AttrInt64(name, len(heads)))


def _resize(node: ir.Node, masks: Mapping[ir.Value, np.ndarray], probe: Probe) -> None:
    """Correct a node that spells out the number of channels."""
    if is_op(node, "Split"):
        sizes = [masks[x].sum() if x in masks else probe.shape(x)[-1] for x in node.outputs]
        if attribute(node, "split"):
            node.attributes.add(ir.AttrInt64s("split", [*map(int, sizes)]))
            return
        node.attributes.pop("num_outputs", None)
        node.resize_inputs(2)
    elif is_op(node, "Reshape") and (shape := constant(node.inputs[1])) is not None:
        sizes = [*shape[:-1], masks[node.outputs[0]].sum()]
    else:
        return
    node.replace_input_with(1, Builder(node).constant(ints(*sizes)))


def _rebuild(linear: Linear, weight: np.ndarray, bias: np.ndarray) -> None:
    name, linear.node.name = linear.name, None
    result = build_linear(Builder(linear.node), linear.input, weight, bias, name)
    if len(bias) == len(linear.bias):
        result.shape, result.type = linear.output.shape, linear.output.type
    linear.replace(result)
