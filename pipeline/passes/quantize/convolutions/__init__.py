"""Convolutions in integer kernels, from the first to the last."""

from typing import Any

import onnx_ir as ir

from pipeline.data.batches import Data
from pipeline.graph.edit import operand
from pipeline.graph.files import tidy
from pipeline.passes.quantize.convolutions.calibration import observe_distributions, observe_reach
from pipeline.passes.quantize.convolutions.emit import (
    fuse_silu,
    write_activations,
    write_parameters,
)
from pipeline.passes.quantize.convolutions.equalization import equalize
from pipeline.passes.quantize.convolutions.ranges import choose_ranges
from pipeline.passes.quantize.convolutions.region import find_kernels
from pipeline.passes.quantize.convolutions.rounding import round_layer
from pipeline.passes.quantize.convolutions.selection import select_convolutions
from pipeline.progress import track


def quantize_convolutions(
    model: ir.Model, data: Data | None, qdq_only: bool
) -> tuple[list[dict[str, Any]], dict[str, list[str]]]:
    """The quantized layers, and the names of the others under the reason for each.

    The statistics are several times the model's size, so they are not cached.
    """
    layers, left_in_float = select_convolutions(model.graph, calibrated=data is not None)
    if data is None or not layers:
        return [], left_in_float
    kernels = find_kernels(model.graph, layers)
    equalized = equalize(kernels, observe_reach(model, kernels, data))
    tidy(model)
    kernels = find_kernels(model.graph, layers)
    histograms, moments = observe_distributions(model, kernels, data)
    ranges = choose_ranges(kernels, histograms)
    for layer in track(layers, "Rounding convolutions", len(layers)):
        step = ranges[operand(layer.node, 0)].step
        write_parameters(layer, round_layer(layer, moments.pop(layer.node), step), step)
    write_activations(kernels, ranges)
    if not qdq_only:
        fuse_silu(model)
    tidy(model)
    return [
        {"name": layer.name, "activations": "static", "equalized": layer.node in equalized}
        for layer in layers
    ], left_in_float
