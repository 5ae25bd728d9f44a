"""Embedding tables in int8, with a scale for each row."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, attribute, constant, ints, is_op, operand, readers, replace
from pipeline.passes.quantize.formats import NOT_LISTED, Format, WeightFormat
from pipeline.passes.quantize.weights import slabs

# A smaller table, such as BERT's two segment rows, adds noise to every token and saves nothing.
_FEWEST_ROWS, _FEWEST_COLUMNS = 8, 8
_READ_IN_FLOAT = "a float operator reads the table too, so int8 would only add a copy"

Tables = dict[ir.Value, list[ir.Node]]


def find_tables(graph: ir.Graph) -> Tables:
    """Each table, and the Gather nodes that look rows up in it."""
    tables = defaultdict(list)
    for node in graph:
        is_lookup = is_op(node, "Gather") and attribute(node, "axis", 0) == 0
        table = constant(node.inputs[0]) if is_lookup else None
        if table is None or table.ndim != 2 or table.dtype != np.float32:
            continue
        rows, columns = table.shape
        if rows >= _FEWEST_ROWS and columns >= _FEWEST_COLUMNS and np.isfinite(table).all():
            tables[operand(node, 0)].append(node)
    return tables


def select_tables(graph: ir.Graph, form: Format) -> tuple[Tables, dict[str, list[str]]]:
    """The tables to quantize, and the names of the others under the reason."""
    tables = find_tables(graph)
    if not form.allows("Gather"):
        reason = NOT_LISTED
    elif form.target == "tensorrt":
        reason = "TensorRT's int8 weights are for products and convolutions"
    else:
        return tables, {}
    return {}, {reason: [str(table.name) for table in tables]} if tables else {}


def write_lookups(
    lookups: list[ir.Node], values: np.ndarray, scales: np.ndarray, form: WeightFormat
) -> ir.Value:
    """Only the rows that are looked up are turned back into floats. Returns the stored table."""
    first = Builder(lookups[0])
    stored = first.constant(values, str(operand(lookups[0], 0).name))
    row_scales = first.constant(form.stored_scales(scales[..., np.newaxis]), "row_scales")
    for lookup in lookups:
        rows = build_lookup(Builder(lookup), stored, row_scales, operand(lookup, 1), form)
        replace(lookup.outputs[0], rows)
    return stored


def build_lookup(
    builder: Builder, table: ir.Value, scales: ir.Value, ids: ir.Value, form: WeightFormat
) -> ir.Value:
    op, row = builder.op, np.asarray(constant(table)).shape[1:]
    rows = op("Cast", op("Gather", table, ids), to=ir.DataType.FLOAT)
    if form.zero_point:
        rows = op("Sub", rows, np.float32(form.zero_point))
    rows = op("Mul", rows, op("Gather", scales, ids) if form.per_channel else scales)
    if len(row) == 1:
        return rows
    # A table that is tied to a weight in blocks has that weight's layout.
    return op("Reshape", rows, op("Concat", op("Shape", ids), ints(row[0] * row[1]), axis=0))


def round_table(table: ir.Value, form: WeightFormat) -> tuple[np.ndarray, np.ndarray]:
    """The values to store, and each row's scale."""
    rows = np.asarray(constant(table))
    largest = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    scales = form.shared(np.maximum(largest / form.largest, 1e-30))
    values = np.empty(rows.shape, np.int8)
    for part in slabs(rows.T):
        values[part] = np.rint(rows[part] / scales[part, np.newaxis])
    return form.stored(values), scales


def quantize_tables(
    graph: ir.Graph, form: Format, kept: Collection[str]
) -> tuple[list[dict[str, Any]], dict[str, list[str]]]:
    """The quantized tables, and the names of the others under the reason for each."""
    tables, left_in_float = select_tables(graph, form)
    layers = []
    for table, lookups in tables.items():
        if table.name in kept:
            continue
        if set(readers(table)) - set(lookups):
            left_in_float.setdefault(_READ_IN_FLOAT, []).append(str(table.name))
        else:
            write_lookups(lookups, *round_table(table, form.weights), form.weights)
            layers.append(form.describe(str(table.name), "table"))
    return layers, left_in_float
