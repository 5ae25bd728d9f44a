"""What several fusions look for."""

import onnx_ir as ir

from pipeline.graph.constants import is_known
from pipeline.graph.edit import operand, produced_by, sole_reader
from pipeline.passes.optimize.rewrite import Probes


def without_bias(value: ir.Value, probes: Probes) -> tuple[ir.Value, ir.Value | None]:
    """Return ``(x, b)`` where the value is ``x + b`` for a vector ``b``, and has one reader."""
    if (add := produced_by(value, "Add")) and sole_reader(value):
        for index in (0, 1):
            source, bias = operand(add, index), operand(add, 1 - index)
            is_vector = is_known(bias) and probes[0].shape(bias) == probes[0].shape(value)[-1:]
            if is_vector and is_alike(source, value, probes):
                return source, bias
    return value, None


def is_alike(first: ir.Value, second: ir.Value, probes: Probes) -> bool:
    return all(probe.shape(first) == probe.shape(second) for probe in probes)
