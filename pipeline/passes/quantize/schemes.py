"""The schemes that are open to the input of a group of layers, and the best of them."""

from dataclasses import replace

import numpy as np

from pipeline.passes.quantize.activations import ActivationPlan
from pipeline.passes.quantize.algorithms.range_search import ENOUGH_ROWS, HEADROOM
from pipeline.passes.quantize.algorithms.rotation import is_rotated
from pipeline.passes.quantize.algorithms.smoothquant import SmoothQuant
from pipeline.passes.quantize.calibration.statistics import Statistics
from pipeline.passes.quantize.config import Config
from pipeline.passes.quantize.layers.folding import Fold
from pipeline.passes.quantize.layers.linear import LinearLayer
from pipeline.passes.quantize.plan import LinearPlan

# Rotated values are normal. Clipping at this many standard deviations costs less than it saves.
_ROTATED_RANGE = 4.2
# No normalization bounds attention's result. Where an unseen input draws a head to a single token,
# it reaches far beyond the averages that calibration saw.
_ATTENTION_HEADROOM = 1.5
# Blocks must remove this share of the output's variance, to replace a scheme of each kind.
_NEED = {"per_token": 1.5e-4, "static": 1e-3}


def best_inputs(
    members: list[LinearPlan],
    matrix: np.ndarray,
    seen: Statistics,
    config: Config,
    fold: Fold | None,
    may_smooth: bool,
) -> list[ActivationPlan]:
    """Return the plans that are open to a group's input, the best first.

    A plan in blocks stands alone, since it goes with other weights.
    """
    first, bound = members[0], members[0].layer.lower_bound
    smoother = SmoothQuant(matrix, first.weights, seen, bound)
    if first.input.scheme == "per_block":
        return [smoother.best(first.input.spec, fold, may_smooth)]
    if not (first.in_blocks and config.static):
        headroom, plans = _headroom(first.layer), smoother.plans(config, fold, may_smooth)
        return [replace(plan, scale=plan.scale * headroom) for plan in plans]

    # A decoder's prompts are unlike its calibration text, so no range may come from that.
    spec = ActivationPlan.per_block(first.in_blocks).spec
    finer = SmoothQuant(matrix, first.in_blocks, seen, bound).best(spec, fold, may_smooth)
    if seen.row_count < ENOUGH_ROWS:
        # It runs on the last token alone, and there blocks are the fastest too.
        return [finer]
    if is_rotated(first.layer.input):
        fixed = ActivationPlan.static(config.static, -_ROTATED_RANGE, _ROTATED_RANGE)
        faster = smoother.unsmoothed(fixed)
    else:
        faster = smoother.best(config.per_token, fold, may_smooth)
    return [finer if (faster.noise or 0) - (finer.noise or 0) > _NEED[faster.scheme] else faster]


def _headroom(layer: LinearLayer) -> float:
    if layer.reads_attention:
        return _ATTENTION_HEADROOM
    # A product has long tails, and smoothing stretches each channel's over the whole range.
    return HEADROOM if layer.reads_gated else 1
