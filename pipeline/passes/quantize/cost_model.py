"""Leaving in float the layers that int8 would slow down.

A model's time is taken to be a sum of units of work, each with a CPU's price in float and in int8.
Nothing is timed, so a recipe always gives the same model.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import compress, pairwise
from math import prod

import numpy as np
import onnx_ir as ir

from pipeline.graph.linear import Linear
from pipeline.graph.probe import Probe
from pipeline.passes.quantize.work import Span, Work, Workload, covering, row_work
from pipeline.targets.costs import Costs

# A model this quick spends its time on the runtime's overhead, and int8 is kept for its size.
_ONLY_OVERHEAD_NS = 1e6
# A gain of less than this share of the time in float is within the cost model's error.
_LEAST_GAIN = 0.005
# int8 must win by more than that error, since float is the more exact, and other CPUs differ.
_MARGIN = 1.15
# A gain on one CPU does not make up for being slower than float on another.
_LOSS_WEIGHT = 100
# Every pair of this many places is priced at once.
_MOST_PLACES = 256


def slower_in_int8(
    graph: ir.Graph, convolutions: Collection[ir.Node], probe: Probe, cpus: Sequence[Costs]
) -> list[ir.Node]:
    """Return the convolutions that should compute in float.

    Again and again, the stretch of them that saves most on the average CPU goes to float. Every
    round must save a share of the time, so their number does not grow with the network.
    """
    workload, left = Workload(graph, probe), [node for node in graph if node in convolutions]
    # The axes are the parts, their three states, and the CPUs.
    prices = np.array(
        [[[_nanoseconds(x, costs) for costs in cpus] for x in part.work] for part in workload.parts]
    )
    if not left or (in_float := prices[:, 0].sum(axis=0)).min() <= _ONLY_OVERHEAD_NS:
        return []
    prices /= in_float
    work = workload.total(left)
    shares = np.array([_nanoseconds(work, costs) for costs in cpus]) / in_float
    while left:
        stretch, after = _best_stretch(*_changes(workload, prices, left), shares, len(left))
        if _score(shares) - _score(after) < _LEAST_GAIN:
            break
        del left[stretch]
        shares = after
    kept = set(left)
    return [node for node in convolutions if node not in kept]


def narrow_linears(
    linears: Collection[Linear], probe: Callable[[], Probe], costs: Costs
) -> list[Linear]:
    """Return the layers so narrow that rounding a row takes longer than int8 saves on it."""
    prices = [row_nanoseconds(len(x.weight), len(x.bias), costs) for x in linears]
    if all(in_int8 <= in_float for in_float, in_int8 in prices):
        return []
    rows = [prod(probe().shape(linear.input)[:-1]) for linear in linears]
    in_float, in_int8 = np.transpose(prices) * rows
    if in_float.sum() < _ONLY_OVERHEAD_NS:
        return []
    return list(compress(linears, in_int8 - in_float > _LEAST_GAIN * in_float.sum()))


def row_nanoseconds(inputs: int, outputs: int, costs: Costs) -> np.ndarray:
    """Return a linear layer's time for one row, in float and in int8."""
    amounts = row_work(inputs, outputs)
    return np.array([*amounts.values()]) @ np.array([costs[unit] for unit in amounts])


def _nanoseconds(work: Work, costs: Costs) -> float:
    return sum(costs[unit][side] * (1, _MARGIN)[side] * n for (unit, side), n in work.items())


def _changes(
    workload: Workload, prices: np.ndarray, left: Sequence[ir.Node]
) -> tuple[np.ndarray, np.ndarray]:
    """Return spans, and how each CPU's time changes if a stretch that covers one goes to float."""
    spans, rows = workload.spans(left), list[tuple[int, ...]]()
    for index, part in enumerate(workload.parts):
        if not (own := [spans[node] for node in part.nodes if node in spans]):
            continue
        # A row holds a span, the part, its state after the change, and its state before.
        rows.append((*covering(own), index, 0, 1))
        if len(own) == len(part.nodes):
            # One node in float makes the part a mixed one. A stretch that covers k of these spans
            # covers k − 1 pairs of neighbours, so the change is counted once.
            inner = _innermost(own)
            rows += [(*span, index, 1, 2) for span in inner]
            rows += [(*covering(pair), index, 2, 1) for pair in pairwise(inner)]
    table = np.array(rows)
    parts, after, before = table[:, 2:].T
    return table[:, :2], prices[parts, after] - prices[parts, before]


def _innermost(spans: Sequence[Span]) -> list[Span]:
    """Return, in order, the spans that have no other inside them."""
    kept: list[Span] = []
    for first, last in sorted(spans, key=lambda span: (span[1], -span[0])):
        if not kept or first > kept[-1][0]:
            kept.append((first, last))
    return kept


def _best_stretch(
    spans: np.ndarray, changes: np.ndarray, shares: np.ndarray, count: int
) -> tuple[slice, np.ndarray]:
    """Return the best stretch of ``count`` convolutions, and the shares of the time after it.

    In a long list, the ends are first chosen among evenly spaced places, and then more finely.
    """
    ranges = np.array([[0, count], [0, count]])
    while True:
        step = -(-np.ptp(ranges, axis=1).max() // _MOST_PLACES)
        starts, ends = (np.r_[low:high:step, high] for low, high in ranges)
        rows = np.searchsorted(starts, spans[:, 0], "right") - 1
        columns = np.searchsorted(ends, spans[:, 1], "right")
        fits = (rows >= 0) & (columns < len(ends))
        table = np.zeros((len(starts), len(ends), len(shares)))
        np.add.at(table, (rows[fits], columns[fits]), changes[fits])
        table = shares + table[::-1].cumsum(axis=0)[::-1].cumsum(axis=1)
        row, column = np.unravel_index(_score(table).argmin(), table.shape[:2])
        if step == 1:
            return slice(starts[row], ends[column]), table[row, column]
        ranges = np.add.outer([starts[row], ends[column]], [-step, step]).clip(0, count)


def _score(shares: np.ndarray) -> np.ndarray:
    return np.mean(shares + _LOSS_WEIGHT * np.maximum(shares - 1, 0), axis=-1)
