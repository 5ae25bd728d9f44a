"""int8 weight products. Residuals, normalization, softmax and activations stay in float."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.cache import Cache
from pipeline.data.batches import Data
from pipeline.fingerprint import code_digest
from pipeline.graph.edit import Builder
from pipeline.graph.files import tidy
from pipeline.graph.linear import Linear
from pipeline.passes.quantize.activations import Scheme, uncalibrated_scheme
from pipeline.passes.quantize.emit import RUNTIME_DOMAIN, cheapen_gelu, write_fused, write_qdq
from pipeline.passes.quantize.folding import find_fold, origin
from pipeline.passes.quantize.planning import Plan, Planner
from pipeline.passes.quantize.selection import select_layers
from pipeline.passes.quantize.statistics import Statistics, calibrate, load_statistics, pooled
from pipeline.passes.quantize.tables import find_tables, tied_lookups, write_lookups
from pipeline.passes.quantize.weights import quantize_weight
from pipeline.progress import track

Tied = dict[ir.Node, list[ir.Node]]
"""The table lookups that share each layer's weight."""


def quantize_products(
    model: ir.Model, data: Data | None, qdq_only: bool, cache: Cache, key: list[str]
) -> tuple[list[dict[str, Any]], dict[str, list[str]]]:
    """The quantized layers, and the names of the others under the reason for each."""
    linears, left_in_float = select_layers(model)
    tables = find_tables(model.graph)
    tied = {linear.node: found for linear in linears if (found := tied_lookups(linear, tables))}
    if data is None or not linears:
        layers = [
            _write(linear, uncalibrated_scheme(linear.input), None, qdq_only, tied)
            for linear in track(linears, "Quantizing", len(linears))
        ]
    else:
        layers = _quantize_calibrated(
            linears, _statistics(model, linears, data, cache, key), qdq_only, tied
        )
    tidy(model)
    if layers and not qdq_only:
        model.opset_imports[RUNTIME_DOMAIN] = 1
        cheapen_gelu(model.graph)
    return layers, left_in_float


def _statistics(
    model: ir.Model, linears: list[Linear], data: Data, cache: Cache, key: list[str]
) -> dict[ir.Node, Statistics]:
    """Cached apart from the result, so that another mode reuses them."""
    widths = {linear.input: len(linear.weight) for linear in linears}
    folder = cache.entry(
        "calibration",
        [key, [linear.name for linear in linears], code_digest("graph", "passes/quantize")],
        lambda folder: calibrate(model, widths, data, folder),
    )
    by_input = {value: load_statistics(folder, index) for index, value in enumerate(widths)}
    return {linear.node: by_input[linear.input] for linear in linears}


def _quantize_calibrated(
    linears: list[Linear], statistics: dict[ir.Node, Statistics], qdq: bool, tied: Tied
) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for linear in linears:
        groups[origin(linear.input)].append(linear)
    by_output = {linear.output: linear for linear in linears if linear.node not in tied}
    plans: dict[ir.Node, Plan] = {}
    # Smoothing a layer can change the one before it, so none is rounded until all are smoothed.
    for group in track(groups.values(), "Choosing scales", len(groups)):
        may_smooth = not any(linear.node in tied for linear in group)
        fold = find_fold(group, by_output) if may_smooth else None
        weight = np.concatenate([linear.weight for linear in group], axis=1)
        observed = pooled([statistics[linear.node] for linear in group])
        plan = Planner(group[0].input, weight, observed).best(fold, qdq, may_smooth)
        if fold:
            fold.apply(plan.shift, plan.scale)
        for linear in group:
            _absorb(linear, plan)
            plans[linear.node] = plan
    layers = []
    for linear in track(linears, "Quantizing", len(linears)):
        plan = plans[linear.node]
        smoothed = statistics[linear.node].transformed(plan.shift, plan.scale)
        layer = _write(linear, plan.scheme, smoothed, qdq, tied)
        layers.append({**layer, "smoothed": bool((plan.scale != 1).any()), "noise": plan.noise})
    return layers


def _absorb(linear: Linear, plan: Plan) -> None:
    """``x @ W + b = ((x - shift) / scale) @ (scale · W) + (b + shift @ W)``"""
    linear.bias = linear.bias + plan.shift @ linear.weight
    if (plan.scale != 1).any():
        linear.weight = linear.weight * plan.scale[:, np.newaxis]
    if plan.multiplies:
        linear.node.replace_input_with(
            0, Builder(linear.node).op("Mul", linear.input, 1 / plan.scale)
        )


def _write(
    linear: Linear, scheme: Scheme, statistics: Statistics | None, qdq: bool, tied: Tied
) -> dict[str, Any]:
    clips = linear.node not in tied
    weight = quantize_weight(linear.weight, statistics.variance if statistics and clips else None)
    bias = linear.bias
    if statistics:
        # On average, the rounded weights then give the same output as the exact ones.
        bias = bias + statistics.mean @ (linear.weight - weight.restored())
    builder = Builder(linear.node)
    if linear.node in tied:
        # Stored once; the runtime transposes it as it loads.
        stored = builder.op(
            "Transpose", write_lookups(tied[linear.node], weight.values.T, weight.scales)
        )
    else:
        stored = builder.constant(weight.values, f"{linear.name}.weight")
    source = scheme.build(builder, linear.input, len(linear.weight))
    (write_qdq if qdq else write_fused)(linear, source, stored, weight.scales, bias)
    return {"name": linear.name, "activations": scheme.name}
