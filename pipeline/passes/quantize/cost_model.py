"""Leaving in float the layers that int8 would slow down.

A model's time is taken to be a sum of units of work, each with a CPU's price in float and in int8.
An operator between convolutions follows its inputs, and each tensor that enters or leaves a region
of either kind is converted. Nothing is timed, so a recipe always gives the same model.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import compress
from math import prod

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import attribute, constant, is_op, operand, readers
from pipeline.graph.linear import Linear
from pipeline.graph.operators import ELEMENTWISE
from pipeline.graph.probe import Probe
from pipeline.passes.quantize.emit.groups import groups_to_merge
from pipeline.targets.costs import LANES, Costs

Choices = Mapping[ir.Node, np.ndarray]
"""For each convolution that may be int8, whether it is in each of several candidates."""

_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool")
_BETWEEN = (*ELEMENTWISE, *_POOLS, "Clip", "HardSigmoid", "Concat")
# A model this quick spends its time on the runtime's overhead, and int8 is kept for its size.
_ONLY_OVERHEAD_NS = 1e6
# Of the time in float. A smaller gain is within the model's error.
_LEAST_GAIN = 0.005
# int8 must win by more than that error, since float is the more exact, and other CPUs differ.
_MARGIN = 1.15
# A gain on one CPU does not make up for being slower than float on another.
_LOSS_WEIGHT = 100


def slower_in_int8(
    graph: ir.Graph, convolutions: Collection[ir.Node], probe: Probe, cpus: Sequence[Costs]
) -> list[ir.Node]:
    """Again and again, the stretch of them goes to float that saves most on the average CPU."""
    left = [node for node in graph if node in convolutions]
    in_float = _nanoseconds(graph, {}, 1, probe, cpus)
    while left and in_float.min() > _ONLY_OVERHEAD_NS:
        # The first stretch is empty.
        starts, ends = np.triu_indices(len(left) + 1)
        choices = {node: (i < starts) | (i >= ends) for i, node in enumerate(left)}
        shares = _nanoseconds(graph, choices, len(starts), probe, cpus) / in_float
        scores = np.mean(shares + _LOSS_WEIGHT * np.maximum(shares - 1, 0), axis=0)
        best = int(scores.argmin())
        if scores[0] - scores[best] < _LEAST_GAIN:
            break
        del left[starts[best] : ends[best]]
    return [node for node in convolutions if node not in left]


def narrow_linears(
    linears: Collection[Linear], probe: Callable[[], Probe], costs: Costs
) -> list[Linear]:
    """Those so narrow that rounding a row takes longer than int8 saves on it."""
    prices = [row_nanoseconds(len(x.weight), len(x.bias), costs) for x in linears]
    if all(in_int8 <= in_float for in_float, in_int8 in prices):
        return []
    rows = [prod(probe().shape(linear.input)[:-1]) for linear in linears]
    in_float, in_int8 = np.transpose(prices) * rows
    if in_float.sum() < _ONLY_OVERHEAD_NS:
        return []
    return list(compress(linears, in_int8 - in_float > _LEAST_GAIN * in_float.sum()))


def row_nanoseconds(inputs: int, outputs: int, costs: Costs) -> np.ndarray:
    """Of a linear layer, in float and in int8."""
    amounts = row_work(inputs, outputs)
    return np.array([*amounts.values()]) @ np.array([costs[unit] for unit in amounts])


def row_work(inputs: int, outputs: int) -> dict[str, float]:
    products, values = inputs * outputs, inputs + outputs
    return {"linear_rows": 1, "linear_products": products, "linear_values": values}


def _nanoseconds(
    graph: ir.Graph, choices: Choices, count: int, probe: Probe, cpus: Sequence[Costs]
) -> np.ndarray:
    """``[cpus, candidates]``"""
    totals = np.zeros((len(cpus), count))
    for unit, in_float, in_int8 in work(graph, choices, probe):
        for total, costs in zip(totals, cpus, strict=True):
            total += costs[unit][0] * in_float + _MARGIN * costs[unit][1] * in_int8
    return totals


def work(
    graph: ir.Graph, choices: Choices, probe: Probe
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """A unit, how much of it is done in float, and how much in int8."""
    never = np.zeros(1, bool)
    in_int8: dict[ir.Node | None, np.ndarray] = {}
    for node in graph:
        before = [in_int8[x.producer()] for x in node.inputs if x and x.producer() in in_int8]
        if is_op(node, "Conv"):
            in_int8[node] = choices.get(node, never)
        elif before and is_op(node, *_BETWEEN):
            in_int8[node] = sum(before, never)
        else:
            continue
        as_float, as_int8 = (_units(node, probe, is_int8) for is_int8 in (False, True))
        for unit, amount in as_float.items():
            yield unit, amount * ~in_int8[node], as_int8[unit] * in_int8[node]

    def kinds(node: ir.Node | None) -> tuple[np.ndarray, np.ndarray]:
        return (~in_int8[node], in_int8[node]) if node in in_int8 else (never, never)

    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        ends: list[ir.Node | None] = [*readers(value), *[None] * value.is_graph_output()]
        if value.name in probe.shapes and any(n in in_int8 for n in (value.producer(), *ends)):
            own = kinds(value.producer())
            changes = [sum((own[i] ^ kinds(end)[i] for end in ends), never) for i in (0, 1)]
            size = prod(probe.shape(value))
            yield "conversions", 1.0 * changes[0], 1.0 * changes[1]
            yield "converted_values", size * changes[0], size * changes[1]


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
