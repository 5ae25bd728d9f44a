"""int8 weight products. Residuals, normalization, softmax and activations stay in float."""

import dataclasses
from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.core.progress import track
from pipeline.graph.edit import Builder, operand
from pipeline.graph.files import tidy, unmap_weights
from pipeline.graph.linear import Linear, build_linear
from pipeline.passes.quantize.activations import Scheme, uncalibrated_scheme
from pipeline.passes.quantize.emit import RUNTIME_DOMAIN, build_product, cheapen_gelu, stored_values
from pipeline.passes.quantize.formats import Format, WeightFormat
from pipeline.passes.quantize.groups import Calibration, Group, plan_groups
from pipeline.passes.quantize.naming import Choices
from pipeline.passes.quantize.planning import Plan
from pipeline.passes.quantize.selection import select_layers
from pipeline.passes.quantize.statistics import Statistics
from pipeline.passes.quantize.tables import write_lookups
from pipeline.passes.quantize.ties import Tie, find_ties
from pipeline.passes.quantize.weights import Int8Weight, quantize_weight

Tied = dict[ir.Node, Tie]


def quantize_products(
    model: ir.Model, calibration: Calibration | None, form: Format, choices: Choices
) -> tuple[list[dict[str, Any]], dict[str, list[str]]]:
    """The quantized layers, and the names of the others under the reason for each."""
    linears, left_in_float = select_layers(model, form)
    tied = find_ties(model.graph, linears, form)
    for linear in linears:
        # A tied weight is stored once, so its two uses stay in float together.
        lookups = tied[linear.node].lookups if linear.node in tied else []
        names = {linear.name, *(str(operand(node, 0).name) for node in lookups)}
        if names & choices.kept:
            choices.kept.update(names)
    if calibration is None or not linears:
        chosen = [linear for linear in linears if linear.name not in choices.kept]
        layers = [
            _write(linear, uncalibrated_scheme(linear.input, form), None, form, tied)
            for linear in track(chosen, "Quantizing", len(chosen))
        ]
    else:
        groups = plan_groups(model, linears, tied, calibration, form)
        layers = _quantize_groups(groups, form, tied, choices)
    # The replaced weights' pages would otherwise stay until the garbage is collected.
    unmap_weights(model)
    tidy(model)
    if layers and not form.qdq:
        model.opset_imports[RUNTIME_DOMAIN] = 1
        cheapen_gelu(model.graph)
    return layers, left_in_float


def _quantize_groups(
    groups: list[Group], form: Format, tied: Tied, choices: Choices
) -> list[dict[str, Any]]:
    work, folds = [], defaultdict(list)
    for group in groups:
        names = [linear.name for linear in group.linears]
        asked = {choices.activations.get(name) for name in names}
        # The layers share one scheme, and the safer one wins.
        plan = group.plans[next((s for s in ("per_token", "static") if s in asked), "auto")]
        is_smoothed = not choices.kept.issuperset(names)
        if group.fold and is_smoothed and group.fold.producer:
            folds[group.fold.producer.node].append((group.fold, plan))
        elif group.fold and is_smoothed:
            group.fold.apply(plan.shift, plan.scale)
        for linear, statistics in zip(group.linears, group.statistics, strict=True):
            work.append((linear, plan, statistics, is_smoothed))
            if is_smoothed and plan.multiplies:
                scaled = Builder(linear.node).op("Mul", linear.input, 1 / plan.scale)
                linear.node.replace_input_with(0, scaled)
    layers = []
    for linear, plan, statistics, is_smoothed in track(work, "Quantizing", len(work)):
        # Each weight is smoothed just before it is rounded, so one float copy is alive at a time.
        original = linear.weight
        if is_smoothed:
            absorb(linear, plan)
        for fold, later in folds[linear.node]:
            fold.apply(later.shift, later.scale)
        if linear.name not in choices.kept:
            smoothed = statistics.transformed(plan.shift, plan.scale)
            layer = _write(linear, plan.scheme, smoothed, form, tied)
            layers.append({**layer, "smoothed": bool((plan.scale != 1).any()), "noise": plan.noise})
        elif linear.node not in tied:
            # Its neighbours' smoothing may have changed its weights.
            name, linear.node.name = linear.name, None
            parts = linear.input, linear.weight, linear.bias, name
            linear.replace(build_linear(Builder(linear.node), *parts))
        linear.weight = original
    return layers


def absorb(linear: Linear, plan: Plan) -> None:
    """``x @ W + b = ((x - shift) / scale) @ (scale · W) + (b + shift @ W)``"""
    linear.bias = linear.bias + plan.shift @ linear.weight
    if (plan.scale != 1).any():
        linear.weight = linear.weight * plan.scale[:, np.newaxis]


def round_linear(
    linear: Linear, statistics: Statistics | None, form: WeightFormat, clips: bool
) -> tuple[Int8Weight, Linear]:
    """The int8 weight, and the layer with the bias that goes with it."""
    weight = quantize_weight(
        linear.weight, statistics.variance if statistics and clips else None, form
    )
    if statistics is None:
        return weight, linear
    # On average, the rounded weights then give the same output as the exact ones.
    bias = linear.bias + weight.mean_error(linear.weight, statistics.mean)
    return weight, dataclasses.replace(linear, bias=bias)


def _write(
    linear: Linear, scheme: Scheme, statistics: Statistics | None, form: Format, tied: Tied
) -> dict[str, Any]:
    weight, linear = round_linear(linear, statistics, form.weights, clips=linear.node not in tied)
    builder, tie = Builder(linear.node), tied.get(linear.node, Tie([]))
    stored = tie.stored = tie.stored or _store(builder, linear, weight, tie.lookups, form.weights)
    result = build_product(builder, linear, linear.input, scheme, stored, weight.scales, form)
    linear.replace(result)
    return form.describe(linear.name, scheme.name)


def _store(
    builder: Builder, linear: Linear, weight: Int8Weight, lookups: list[ir.Node], form: WeightFormat
) -> ir.Value:
    values = stored_values(weight, form)
    if not lookups:
        return builder.constant(values, f"{linear.name}.weight")
    if form.block:
        return write_lookups(lookups, values, weight.scales.T, form)
    # The runtime transposes the table as it loads.
    return builder.op("Transpose", write_lookups(lookups, values.T, weight.scales, form))
