"""The layers that read one tensor, with their statistics and the plans that they can share.

Neither depends on which layers a recipe keeps in float or gives a scheme, so both are cached
apart from the result.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.core.cache import Cache, read_json, write_json
from pipeline.core.progress import track
from pipeline.data.batches import Data
from pipeline.graph.linear import Linear
from pipeline.passes.quantize.activations import SCHEMES, Static
from pipeline.passes.quantize.folding import Fold, find_fold, origin
from pipeline.passes.quantize.formats import Format
from pipeline.passes.quantize.histograms import Histogram, calibrated_range
from pipeline.passes.quantize.planning import Plan, Planner
from pipeline.passes.quantize.statistics import (
    Statistics,
    calibrate,
    load_statistics,
    observe,
    pooled,
)


@dataclass(frozen=True)
class Calibration:
    data: Data
    cache: Cache
    model_key: list[str]


@dataclass(frozen=True)
class Group:
    linears: list[Linear]
    statistics: list[Statistics]
    fold: Fold | None
    plans: dict[str, Plan]


def plan_groups(
    model: ir.Model,
    linears: list[Linear],
    tied: Collection[ir.Node],
    calibration: Calibration,
    form: Format,
) -> list[Group]:
    """``tied`` holds the layers whose weight is stored once for several uses, and is not scaled."""
    cache, data = calibration.cache, calibration.data
    widths = {linear.input: len(linear.weight) for linear in linears}
    key = [calibration.model_key, data.fingerprint, [str(value.name) for value in widths]]
    observed = cache.entry("calibration", key, lambda to: calibrate(model, widths, data, to))
    statistics = {value: load_statistics(observed, index) for index, value in enumerate(widths)}

    by_origin = defaultdict(list)
    for linear in linears:
        by_origin[origin(linear.input)].append(linear)
    by_output = {linear.output: linear for linear in linears if linear.node not in tied}
    if not form.weights.per_channel:
        # Scaling a layer's columns is free only when each has a scale of its own.
        by_output = {}
    groups = list(by_origin.values())
    may_smooth = [not any(linear.node in tied for linear in group) for group in groups]
    folds = [find_fold(g, by_output) if may_smooth[i] else None for i, g in enumerate(groups)]
    seen = [[statistics[linear.input] for linear in group] for group in groups]

    def plans_of(index: int) -> dict[str, Plan]:
        weights = [linear.weight for linear in groups[index]]
        weight = np.concatenate(weights, axis=1) if len(weights) > 1 else weights[0]
        planner = Planner(groups[index][0].input, weight, pooled(seen[index]), form)
        return planner.plans(folds[index], may_smooth[index])

    def build(folder: Path) -> None:
        plans = [plans_of(i) for i in track(range(len(groups)), "Choosing scales", len(groups))]
        if form.calibration:
            plans = _recalibrated(model, groups, [found["auto"] for found in plans], data, form)
        for index, found in enumerate(plans):
            _save(found, folder, index)

    folder = cache.entry("plans", [key, repr(form)], build)
    return [Group(g, seen[i], folds[i], _load(folder, i)) for i, g in enumerate(groups)]


def _recalibrated(
    model: ir.Model, groups: list[list[Linear]], plans: list[Plan], data: Data, form: Format
) -> list[dict[str, Plan]]:
    """The recipe's method applies to the smoothed tensors, which takes a second pass."""
    assert form.calibration is not None

    def record(histogram: Histogram, plan: Plan, tensor: np.ndarray) -> None:
        histogram.observe((tensor.reshape(-1, len(plan.scale)) - plan.shift) / plan.scale)

    histograms = [Histogram() for _ in groups]
    observers = {
        linear.input: partial(record, histogram, plan)
        for group, histogram, plan in zip(groups, histograms, plans, strict=True)
        for linear in group
    }
    observe(model, observers, data)
    ranges = (calibrated_range(seen, form.calibration, form.levels) for seen in histograms)
    return [
        dict.fromkeys((Static.name, "auto"), replace(p, scheme=Static.spanning(*r, form.levels)))
        for p, r in zip(plans, ranges, strict=True)
    ]


def _save(plans: dict[str, Plan], folder: Path, index: int) -> None:
    np.save(folder / f"{index}.npy", [(plan.shift, plan.scale) for plan in plans.values()])
    facts = {
        name: [plan.scheme.name, asdict(plan.scheme), plan.noise, plan.multiplies]
        for name, plan in plans.items()
    }
    write_json(folder / f"{index}.json", facts)


def _load(folder: Path, index: int) -> dict[str, Plan]:
    stored = zip(
        read_json(folder / f"{index}.json").items(), np.load(folder / f"{index}.npy"), strict=True
    )
    return {
        name: Plan(shift, scale, SCHEMES[kind](**scheme), *rest)
        for (name, (kind, scheme, *rest)), (shift, scale) in stored
    }
