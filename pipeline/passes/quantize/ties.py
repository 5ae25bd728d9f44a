"""Weights that are stored once for several uses, so that no use may scale or clip them."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import constant
from pipeline.graph.linear import Linear
from pipeline.passes.quantize.formats import Format
from pipeline.passes.quantize.tables import select_tables

# With fewer, each layer gets a smoothed copy, and together they are still smaller than in float.
_FEWEST_SHARERS = 4


@dataclass
class Tie:
    lookups: list[ir.Node]
    """Those in the table that holds the same numbers, if there is one."""
    stored: ir.Value | None = None
    """The int8 weight, once the first layer has written it."""


def find_ties(graph: ir.Graph, linears: list[Linear], form: Format) -> dict[ir.Node, Tie]:
    ties: dict[ir.Node, Tie] = {}
    for table, lookups in select_tables(graph, form)[0].items():
        # Compared by content, because exporters copy tied weights.
        ties |= dict.fromkeys(_holding(np.asarray(constant(table)).T, linears), Tie(lookups))
    by_source = defaultdict(list)
    for linear in linears:
        by_source[linear.weight_source].append(linear)
    for sharers in by_source.values():
        if len(sharers) >= _FEWEST_SHARERS:
            ties = dict.fromkeys(_holding(sharers[0].weight, sharers), Tie([])) | ties
    return ties


def _holding(weight: np.ndarray, linears: list[Linear]) -> list[ir.Node]:
    return [linear.node for linear in linears if np.array_equal(linear.weight, weight)]
