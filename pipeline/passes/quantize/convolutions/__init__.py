"""Convolutions in integer kernels, from the first to the last."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from pipeline.core.progress import track
from pipeline.data.batches import Data
from pipeline.graph.edit import operand
from pipeline.graph.files import tidy, unmap_weights
from pipeline.passes.quantize.activations import Static
from pipeline.passes.quantize.convolutions.calibration import (
    in_rounds,
    observe_distributions,
    observe_reach,
)
from pipeline.passes.quantize.convolutions.emit import (
    meets_a_fork,
    shield_signed_tensors,
    write_activations,
    write_for_tensorrt,
    write_parameters,
)
from pipeline.passes.quantize.convolutions.equalization import equalize
from pipeline.passes.quantize.convolutions.gating import respell_gates, speed_up_gating
from pipeline.passes.quantize.convolutions.layer import Convolution
from pipeline.passes.quantize.convolutions.ranges import choose_ranges
from pipeline.passes.quantize.convolutions.region import Kernel, find_kernels, tensors_of
from pipeline.passes.quantize.convolutions.rounding import Int8Convolution, round_layer
from pipeline.passes.quantize.convolutions.selection import select_convolutions
from pipeline.passes.quantize.formats import Format
from pipeline.passes.quantize.histograms import Histogram


def quantize_convolutions(
    model: ir.Model, data: Data | None, form: Format, kept: Collection[str] = ()
) -> tuple[list[dict[str, Any]], dict[str, list[str]]]:
    """The quantized layers, and the names of the others under the reason for each."""
    layers, left_in_float = select_convolutions(model.graph, data is not None, form)
    layers = [layer for layer in layers if layer.name not in kept]
    if data is None or not layers:
        return [], left_in_float
    if not form.qdq:
        respell_gates(model)
    rounding = round_convolutions(model, layers, data, form)
    for layer in layers:
        input_step = rounding.input_ranges[layer.node].step
        write_parameters(layer, rounding.layers[layer.node], input_step, form)
    if form.target == "tensorrt":
        write_for_tensorrt(rounding.kernels, rounding.ranges)
    else:
        write_activations(rounding.kernels, rounding.ranges, form.levels.symmetric)
    if not form.qdq:
        speed_up_gating(model)
    elif form.levels.dtype == "int8" and model.opset_imports[""] > 20:
        shield_signed_tensors(model.graph)
    tidy(model)
    return [_describe(x, x.node in rounding.equalized, form) for x in layers], left_in_float


def _describe(layer: Convolution, equalized: bool, form: Format) -> dict[str, Any]:
    entry = form.describe(layer.name, Static.name) | {"equalized": equalized}
    # On x86 the runtime fuses only the signed tensors that it can turn into unsigned ones.
    if form.target == "cpu" and form.levels.dtype == "int8" and meets_a_fork(layer):
        entry["computes_in"] = "float on x86"
    return entry


@dataclass(frozen=True)
class Rounding:
    kernels: list[Kernel]
    ranges: dict[ir.Value, Static]
    input_ranges: dict[ir.Node, Static]
    layers: dict[ir.Node, Int8Convolution]
    equalized: Collection[ir.Node]


def round_convolutions(
    model: ir.Model, layers: list[Convolution], data: Data, form: Format
) -> Rounding:
    """Equalizes the model, which stays in float.

    The statistics are several times the model's size, so they are not cached.
    """
    kernels = find_kernels(model.graph, layers, form)
    equalized = equalize(kernels, observe_reach(model, kernels, data))
    unmap_weights(model)
    tidy(model)
    kernels = find_kernels(model.graph, layers, form)
    unfilled = {value: Histogram() for value in tensors_of(kernels)}
    ranges, rounded, as_they_are = {}, {}, form.calibration is not None
    for some in in_rounds(layers):
        moments = observe_distributions(model, kernels, some, unfilled, data, as_they_are)
        if unfilled:
            ranges, unfilled = choose_ranges(kernels, unfilled, form), {}
        for layer in track(some, "Rounding convolutions", len(some)):
            step = ranges[operand(layer.node, 0)].step
            rounded[layer.node] = round_layer(layer, moments.pop(layer.node), step, form.weights)
    inputs = {layer.node: ranges[operand(layer.node, 0)] for layer in layers}
    return Rounding(kernels, ranges, inputs, rounded, equalized)
