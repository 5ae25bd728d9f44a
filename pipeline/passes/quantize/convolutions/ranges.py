"""Each tensor's range: by the recipe's method, or else for the least squared error."""

import numpy as np
import onnx_ir as ir

from pipeline.core.errors import PipelineError
from pipeline.graph.edit import is_op
from pipeline.passes.quantize.activations import Static
from pipeline.passes.quantize.convolutions.region import Kernel
from pipeline.passes.quantize.formats import Format, Levels
from pipeline.passes.quantize.histograms import Histogram, calibrated_range

_TINY = 1e-20
_SHARES = np.geomspace(1, 1 / 16, 49)
# Large activations carry more than their share of the result, and unseen data has more of them.
_CLIPPING_COST = 8.0
# Fewer values for a channel than this say too little about the range of unseen ones.
_ENOUGH_ROWS = 512
_HEADROOM = 1.25
_MOST_INTERVALS_TO_CLIP = 255


def choose_ranges(
    kernels: list[Kernel], histograms: dict[ir.Value, Histogram], form: Format
) -> dict[ir.Value, Static]:
    ceilings = {kernel.output: kernel.ceiling for kernel in kernels}
    ranges = {}
    for value, histogram in histograms.items():
        if not len(histogram.filled()[0]):
            raise PipelineError(
                f"quantize: tensor {value.name!r} is NaN or infinite in every sample"
            )
        ranges[value] = best_range(histogram, form, ceilings.get(value))
    for kernel in kernels:
        # With one range on both sides, the maximum is taken on the integers themselves.
        if is_op(kernel.node, "MaxPool"):
            ranges[kernel.output] = ranges[kernel.inputs[0]]
    return ranges


def best_range(histogram: Histogram, form: Format, ceiling: float | None = None) -> Static:
    levels = form.levels
    if form.calibration:
        low, high = calibrated_range(histogram, form.calibration, levels)
    else:
        low, high = _least_error(histogram, levels)
    if high - low < _TINY:
        high = 1.0
    step = float(np.float32(levels.step(low, min(high, ceiling or np.inf))))
    return Static(step, levels.zero_point(low, step), levels.dtype)


def _least_error(histogram: Histogram, levels: Levels) -> tuple[float, float]:
    """Clipping the tails costs their squared excess, and buys a finer step for all the rest."""
    values, counts = histogram.filled()
    lows, highs = values.min(initial=0) * _SHARES, values.max(initial=0) * _SHARES
    # Sixteen bits have so many levels that headroom costs nothing, and clipping buys nothing.
    if histogram.rows < _ENOUGH_ROWS or levels.intervals > _MOST_INTERVALS_TO_CLIP:
        return lows[0] * _HEADROOM, highs[0] * _HEADROOM
    below = np.maximum(lows[:, None] - values, 0) ** 2 @ counts
    above = np.maximum(values - highs[:, None], 0) ** 2 @ counts
    rounding = counts[values != 0].sum() * levels.step(lows[:, None], highs) ** 2 / 12
    errors = _CLIPPING_COST * (below[:, None] + above) + rounding
    row, column = np.unravel_index(errors.argmin(), errors.shape)
    return lows[row], highs[column]
