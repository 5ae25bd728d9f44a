"""Improving a plan with calibration data: which algorithms run, and in what order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pipeline.core.cache import Cache
from pipeline.core.paging import page_out
from pipeline.core.progress import track
from pipeline.data.batches import Data
from pipeline.graph.files import tidy
from pipeline.graph.stages import runs_in_stages
from pipeline.graph.weights import kept_for
from pipeline.passes.quantize.algorithms.equalization import equalize, unlike_joins
from pipeline.passes.quantize.algorithms.predicted_noise import convolution_noise
from pipeline.passes.quantize.algorithms.range_search import region_ranges
from pipeline.passes.quantize.algorithms.weights import quantize_weights
from pipeline.passes.quantize.calibration import Runs
from pipeline.passes.quantize.calibration.covariance import (
    CovarianceObserver,
    Moments,
    fit_one_pass,
    observe_covariances,
    sweep_covariances,
)
from pipeline.passes.quantize.calibration.histogram import Histogram
from pipeline.passes.quantize.calibration.region import observe_reach, region_runs
from pipeline.passes.quantize.groups import calibrate_groups
from pipeline.passes.quantize.layers.convolution import Convolution
from pipeline.passes.quantize.layers.folding import ColumnFold
from pipeline.passes.quantize.layers.region import find_region, tensors_of
from pipeline.passes.quantize.plan import LayerPlan, Plan, quantized
from pipeline.sessions import calibrating

_PER_TOKEN_GAIN = 1.6


def improve_convolutions(plan: Plan, data: Data) -> None:
    """Equalize the convolutions, search for their ranges, and then round each one's weights."""
    model, config, plans = plan.model, plan.config, quantized(plan.convolutions)
    if not plans or not config.static:
        return
    layers = [convolution.layer for convolution in plans]
    region = find_region(model.graph, layers, config)
    reach = observe_reach(model, region, data)
    unlike = unlike_joins(region, reach)
    changed = equalize(find_region(model.graph, layers, config, unlike), reach)
    page_out()
    tidy(model)
    plan.model_key += [repr(config), *(layer.name for layer in layers)]
    plan.region = find_region(model.graph, layers, config, unlike)

    histograms = {value: Histogram() for value in tensors_of(plan.region)}
    runs = region_runs(model, plan.region, data, raw=config.method is not None)
    for seen in observe_covariances(runs, layers, [(v, h.observe) for v, h in histograms.items()]):
        if not plan.ranges:
            plan.ranges = region_ranges(plan.region, histograms, config.static, config.method)
            for convolution in plans:
                convolution.input = plan.ranges[convolution.layer.input]
                convolution.equalized = convolution.layer.node in changed
        _round(plans, _drained(seen), len(seen))


def improve_linears(plan: Plan, data: Data, cache: Cache) -> None:
    """Choose each linear layer's smoothing, and the scheme of its input."""
    groups = calibrate_groups(plan, data, cache) if plan.linears else []
    plan.linears = [member for group in groups for member in group.members]
    plans = {linear.layer: linear for linear in plan.linears}
    for group in (group for group in groups if quantized(group.members)):
        first, asked = group.members[0], {member.asked_scheme for member in group.members}
        # The layers share one scheme, and the safer one wins.
        fitting = (x for x in first.alternatives if x.scheme in asked)
        input = min(fitting, key=lambda x: x.scheme != "per_token", default=first.alternatives[0])
        if plan.per_token_gain and asked == {None}:
            finest = min(first.alternatives, key=lambda x: x.noise or 0)
            input = (
                finest if (input.noise or 0) > plan.per_token_gain * (finest.noise or 0) else input
            )
        for member in group.members:
            member.input = input
            if member.in_blocks and input.scheme == "per_block":
                member.weights, member.rounding = member.in_blocks, "nearest"
            if member.layer.name in plan.eight_bits:
                wider = plan.config.in_blocks(member.layer.width)
                member.weights, member.rounding = wider or member.weights, "nearest"
        if not isinstance(group.fold, ColumnFold):
            first.norm_fold = group.fold
        elif input.smoothing:
            plans[group.fold.producer].column_folds.append((group.fold.columns, input.smoothing))


def refine(plan: Plan, data: Data) -> bool:
    """Make the plan spend time on less noise, and return whether that was done.

    It is not done where it would take many passes over the data.
    """
    linears = quantized(plan.linears)
    if quantized(plan.convolutions) or not linears or not fit_one_pass([x.layer for x in linears]):
        return False
    if any(linear.input.scheme == "per_block" for linear in linears):
        return False
    for linear in linears:
        linear.rounding = "gptq"
    # On a short text, the nodes of a per-token scale take as long as the layer itself.
    if len({str(shapes) for shapes in data.store.shapes()}) == 1:
        plan.per_token_gain = _PER_TOKEN_GAIN
    return True


def round_with_gptq(plan: Plan, linears: Sequence[LayerPlan[Any]], data: Data) -> None:
    """Round the layers that ask for GPTQ, which takes further passes over the data."""
    if plans := [x for x in quantized(linears) if x.rounding == "gptq" and not x.tie]:
        layers = [linear.layer for linear in plans]
        inputs = list(dict.fromkeys(layer.input for layer in layers))
        runs = Runs(plan.model, data, inputs, singly=True)
        if runs_in_stages(plan.model, calibrating()):
            each = (item for seen in sweep_covariances(runs, layers) for item in _drained(seen))
            _round(plans, each, len(plans))
            return
        for seen in observe_covariances(runs, layers):
            _round(plans, _drained(seen), len(seen))


def _drained(seen: dict[int, CovarianceObserver]) -> Iterator[tuple[int, Moments]]:
    """Hand over each covariance in turn, since it is several times its layer's size."""
    return ((place, seen.pop(place).result()) for place in list(seen))


def _round(
    plans: Sequence[LayerPlan[Any]], seen: Iterator[tuple[int, Moments]], count: int
) -> None:
    for place, moments in track(seen, "Rounding with GPTQ", count):
        plan = plans[place]
        rounded, graph = quantize_weights(plan, moments), plan.layer.node.graph
        assert graph is not None
        plan.rounded = replace(rounded, values=kept_for(graph, rounded.values))
        if isinstance(plan.layer, Convolution):
            plan.input = replace(plan.input, noise=convolution_noise(plan, moments))
        del moments
