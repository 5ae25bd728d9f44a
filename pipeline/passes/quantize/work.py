"""Counting a network's work, in the units that ``targets/costs.py`` has prices for.

An operator between convolutions runs in int8 if any of its inputs does. Each tensor that enters or
leaves a region of either kind is converted.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import onnx_ir as ir

from pipeline.graph.edit import attribute, constant, is_op, operand, readers
from pipeline.graph.operators import ELEMENTWISE
from pipeline.graph.probe import Probe
from pipeline.passes.quantize.emit.groups import groups_to_merge
from pipeline.targets.costs import LANES

Work = dict[tuple[str, int], float]
"""How much of each unit is done in float (0) and in int8 (1)."""
Span = tuple[int, int]
"""The first and the last place in a list of convolutions."""

_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool")
_BETWEEN = (*ELEMENTWISE, *_POOLS, "Clip", "HardSigmoid", "Concat")


@dataclass(frozen=True)
class Part:
    """A node, or a tensor with the nodes that write and read it."""

    nodes: tuple[ir.Node, ...]
    work: tuple[Work, Work, Work]
    """The work if none of the nodes are in int8, if some are, and if all are."""

    def state(self, spans: dict[ir.Node, Span]) -> int:
        """Return the index of the work that is done when the nodes with a span are in int8."""
        in_int8 = [node in spans for node in self.nodes]
        return any(in_int8) + all(in_int8)


class Workload:
    """A graph's convolutions and the operators between them, at the shapes of one run."""

    def __init__(self, graph: ir.Graph, probe: Probe) -> None:
        self._before: dict[ir.Node, list[ir.Node]] = {}
        for node in graph:
            producers = (value.producer() for value in node.inputs if value)
            before = [x for x in producers if x is not None and x in self._before]
            if is_op(node, "Conv"):
                self._before[node] = []
            elif before and is_op(node, *_BETWEEN):
                self._before[node] = before
        self.parts = [*(_of_node(x, probe) for x in self._before), *self._tensors(graph, probe)]

    def spans(self, convolutions: Sequence[ir.Node]) -> dict[ir.Node, Span]:
        """Return the nodes that are in int8 when these convolutions are.

        Each node's span covers the convolutions that keep it in int8.
        """
        spans = {node: (place, place) for place, node in enumerate(convolutions)}
        for node, before in self._before.items():
            if found := [spans[x] for x in before if x in spans]:
                spans[node] = covering(found)
        return spans

    def total(self, convolutions: Sequence[ir.Node]) -> Work:
        """Return all the work that is done when these convolutions are in int8."""
        spans, total = self.spans(convolutions), defaultdict[tuple[str, int], float](float)
        for part in self.parts:
            for unit, amount in part.work[part.state(spans)].items():
                total[unit] += amount
        return total

    def _tensors(self, graph: ir.Graph, probe: Probe) -> Iterator[Part]:
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            ends = [value.producer(), *readers(value), *[None] * value.is_graph_output()]
            inside = tuple(x for x in ends if x is not None and x in self._before)
            if inside and len(ends) > 1 and value.name in probe.shapes:
                units = {"conversions": 1, "converted_values": prod(probe.shape(value))}
                in_float, in_int8 = _on_side(units, 0), _on_side(units, 1)
                both = in_float | in_int8
                is_edge = len(inside) < len(ends)
                yield Part(inside, (in_float, both, in_int8) if is_edge else ({}, both, {}))


def covering(spans: Sequence[Span]) -> Span:
    return min(first for first, _ in spans), max(last for _, last in spans)


def row_work(inputs: int, outputs: int) -> dict[str, float]:
    products, values = inputs * outputs, inputs + outputs
    return {"linear_rows": 1, "linear_products": products, "linear_values": values}


def _on_side(units: Mapping[str, float], side: int) -> Work:
    return {(unit, side): amount for unit, amount in units.items()}


def _of_node(node: ir.Node, probe: Probe) -> Part:
    in_float, in_int8 = (_on_side(_units(node, probe, bool(side)), side) for side in (0, 1))
    return Part((node,), (in_float, in_int8, in_int8))


def _units(node: ir.Node, probe: Probe, is_int8: bool) -> dict[str, float]:
    result = probe.shape(node.outputs[0])
    values = prod(result)
    if is_op(node, "Conv"):
        weight, groups = probe.shape(operand(node, 1)), attribute(node, "group", 1)
        merged = groups_to_merge(weight, groups) if is_int8 else 1
        weight = weight[0], weight[1] * merged, *weight[2:]
        return _of_convolution(weight, groups // merged, values)
    shapes = {probe.shape(x) for x in node.inputs if x and constant(x) is None}
    if is_op(node, "Relu", "Clip") or (is_op(node, "Mul") and len(shapes) == 1):
        return {}  # a part of the convolution or the gate before it
    if is_op(node, *_POOLS):
        return {"other_nodes": 1, "pooled_values": prod(probe.shape(operand(node, 0)))}
    units = {"Add": "sums", "Concat": "sums", "Mul": "scaled_values", "HardSwish": "hard_gates"}
    return {"other_nodes": 1, units.get(node.op_type, "gates"): values}


def _of_convolution(weight: tuple[int, ...], groups: int, values: int) -> dict[str, float]:
    outputs, inputs, *kernel = weight
    width, products = outputs // groups, values * prod(weight[1:])
    if inputs == width == 1:
        return {
            "convolutions": 1,
            "depthwise_products": products,
            "depthwise_results": values,
            "ragged_results": values * bool(outputs % LANES),
        }
    return {
        "convolutions": 1,
        "products": products,
        "idle_products": products * (-width % LANES) / width,
        "results": values,
        "patch_values": products / width * (prod(kernel) > 1),
        "weights": prod(weight),
    }
