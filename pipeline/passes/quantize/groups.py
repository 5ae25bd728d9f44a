"""The linear layers that read one tensor, and so share its smoothing and its scheme.

Neither the statistics nor the alternatives depend on which layers a recipe keeps in float or gives
a scheme, so both are cached apart from the result.
"""

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from pipeline.core.cache import Cache, read_json, write_json
from pipeline.core.paging import page_out
from pipeline.core.progress import track
from pipeline.core.quant_spec import QuantSpec
from pipeline.data.batches import Data
from pipeline.passes.quantize.activations import ActivationPlan, Smoothing
from pipeline.passes.quantize.algorithms.range_search import search_range
from pipeline.passes.quantize.algorithms.rotation import is_rotated
from pipeline.passes.quantize.calibration import Runs, statistics
from pipeline.passes.quantize.calibration.histogram import Histogram
from pipeline.passes.quantize.layers.folding import Fold, find_fold, origin
from pipeline.passes.quantize.plan import LinearPlan, Plan, quantized
from pipeline.passes.quantize.schemes import best_inputs

_FEWEST_ROWS = 32
_UNSEEN = "too few calibration samples reach it"


@dataclass
class Group:
    members: list[LinearPlan]
    may_smooth: bool
    fold: Fold | None


def calibrate_groups(plan: Plan, data: Data, cache: Cache) -> list[Group]:
    """Gives each linear layer its input's moments and its alternatives."""
    every, config = _find_groups(plan), plan.config
    widths = {linear.layer.input: linear.layer.width for linear in plan.linears}
    key = [plan.model_key, data.fingerprint, [str(value.name) for value in widths]]
    observed = cache.entry("calibration", key, partial(statistics.save, plan.model, widths, data))
    places = {value: place for place, value in enumerate(widths)}

    def seen_by(linear: LinearPlan) -> statistics.Statistics:
        return statistics.load(observed, places[linear.layer.input])

    # A mixture may route few of the calibration tokens to one of its experts, or none.
    least = min(data.sample_count, _FEWEST_ROWS)
    groups = [x for x in every if max(seen_by(one).row_count for one in x.members) >= least]
    unseen = {*plan.linears} - {member for group in groups for member in group.members}
    plan.compute_in_float((x.layer.name for x in quantized(unseen)), _UNSEEN)

    def search(group: Group) -> list[ActivationPlan]:
        page_out()
        seen = statistics.pooled([seen_by(x) for x in group.members])
        matrices = [member.layer.matrix for member in group.members]
        matrix = np.concatenate(matrices, axis=-1) if len(matrices) > 1 else matrices[0]
        return best_inputs(group.members, matrix, seen, config, group.fold, group.may_smooth)

    def build(folder: Path) -> None:
        found = [search(group) for group in track(groups, "Choosing scales", len(groups))]
        if config.method:
            found = [[x] for x in _recalibrated(plan, groups, [best for best, *_ in found], data)]
        for index, alternatives in enumerate(found):
            _save(alternatives, folder, index)

    specs = [repr((linear.weights, linear.in_blocks)) for linear in plan.linears]
    folder = cache.entry("plans", [key, repr(config), specs], build)
    for index, group in enumerate(groups):
        alternatives = _load(folder, index)
        for member in group.members:
            member.moments, member.alternatives = seen_by(member).moments, alternatives
    return every


def _find_groups(plan: Plan) -> list[Group]:
    by_origin, producers = defaultdict(list), {}
    for linear in plan.linears:
        by_origin[origin(linear.layer.input)].append(linear)
        # Scaling a layer's columns is free only when each has a scale of its own.
        if not linear.tie and linear.weights.granularity != "tensor":
            producers[linear.layer.linear.output] = linear.layer
    groups = []
    for members in by_origin.values():
        may_smooth = not any(member.tie or is_rotated(member.layer.input) for member in members)
        # A shift changes only the bias, so a tied head can have one. GPT-2's input needs it.
        (first, *others) = members
        may_shift = first.tie and first.input.scheme == "per_block" and not others
        layers = [member.layer for member in members]
        fold = find_fold(layers, producers) if may_smooth or may_shift else None
        groups.append(Group(members, may_smooth, fold))
    return groups


def _recalibrated(
    plan: Plan, groups: list[Group], inputs: list[ActivationPlan], data: Data
) -> list[ActivationPlan]:
    """Choose the smoothed tensors' ranges by the recipe's method, which takes a second pass."""
    spec, method = plan.config.static, plan.config.method
    assert spec is not None

    def record(histogram: Histogram, smoothing: Smoothing | None, tensor: np.ndarray) -> None:
        rows = tensor.reshape(-1, tensor.shape[-1])
        histogram.observe(smoothing.apply(rows) if smoothing else rows)

    histograms = [Histogram() for _ in groups]
    observers = {
        member.layer.input: partial(record, histogram, input.smoothing)
        for group, histogram, input in zip(groups, histograms, inputs, strict=True)
        for member in group.members
    }
    Runs(plan.model, data, list(observers)).show(list(observers.items()))
    ranges = (ActivationPlan.static(spec, *search_range(h, spec, method)) for h in histograms)
    return [
        replace(input, scale=found.scale, zero_point=found.zero_point)
        for input, found in zip(inputs, ranges, strict=True)
    ]


def _save(inputs: list[ActivationPlan], folder: Path, index: int) -> None:
    facts = [asdict(input) for input in inputs]
    arrays = [(x["smoothing"].pop("shift"), x["smoothing"].pop("scale")) for x in facts]
    np.save(folder / f"{index}.npy", arrays)
    write_json(folder / f"{index}.json", facts)


def _load(folder: Path, index: int) -> list[ActivationPlan]:
    facts = read_json(folder / f"{index}.json")
    for x, (shift, scale) in zip(facts, np.load(folder / f"{index}.npy"), strict=True):
        x["spec"] = x["spec"] and QuantSpec(**x["spec"])
        x["smoothing"] = Smoothing(shift, scale, **x["smoothing"])
    return [ActivationPlan(**x) for x in facts]
