"""Matching the layer names in a recipe to those in the graph."""

from dataclasses import dataclass

import onnx_ir as ir

from pipeline.core.errors import PipelineError, suggestion
from pipeline.graph.edit import is_op
from pipeline.graph.linear import find_linears
from pipeline.graph.names import is_named
from pipeline.passes.quantize import Quantize
from pipeline.passes.quantize.tables import find_tables

KEPT = "the recipe keeps it in float"


@dataclass(frozen=True)
class Choices:
    kept: set[str]
    activations: dict[str, str]


def resolve_names(graph: ir.Graph, options: Quantize) -> Choices:
    layers = [linear.name for linear in find_linears(graph)]
    layers += [str(node.name) for node in graph if is_op(node, "Conv")]
    layers += [str(table.name) for table in find_tables(graph)]
    kept = {name for item in options.keep_float for name in _find(item, layers, "keep_float")}
    activations: dict[str, str] = {
        name: scheme
        for item, scheme in options.activations.items()
        for name in _find(item, layers, "activations")
    }
    return Choices(kept, activations)


def _find(pattern: str, layers: list[str], option: str) -> list[str]:
    if found := [layer for layer in layers if is_named(layer, pattern)]:
        return found
    raise PipelineError(
        f"passes.quantize.{option}: no layer is named {pattern!r}. {suggestion(pattern, layers)}"
    )
