"""What a layer costs at each width, and the widths that lose least within a time."""

from collections.abc import Sequence

import numpy as np

from pipeline.passes.prune.layers import Layer
from pipeline.passes.quantize.cost_model import row_nanoseconds
from pipeline.targets.costs import Costs

# Fetching a weight from memory takes about as long as multiplying this many rows by it.
_FETCH_ROWS = 4
# Once quantized, a layer runs about this many nodes, whatever its width.
_NODES = 6
_STEPS = 4096


def nanoseconds(layer: Layer, width: int, rows: Sequence[float], cpus: Sequence[Costs]) -> float:
    """Return the layer's time in int8 at batch 1, summed over the kinds of CPU.

    ``rows`` has the rows of one sample in each of the first projections, and then in the last.
    """
    if not width:
        return 0
    shapes = [*((len(x.weight), width) for x in layer.projections), (width, len(layer.last.bias))]
    total = 0.0
    for costs in cpus:
        for count, shape in zip(rows, shapes, strict=True):
            total += (count + _FETCH_ROWS) * row_nanoseconds(*shape, costs)[1]
        if layer.attention:
            total += 2 * rows[-1] * max(rows) * width * costs["linear_products"][0]
        total += _NODES * costs["other_nodes"][1]
    return total


def choose(
    times: Sequence[Sequence[float]], errors: Sequence[Sequence[float]], allowed: float
) -> list[int]:
    """Pick one of each layer's forms, for the least total error within the time: a knapsack.

    Each layer's last form is its quickest. If even those take too long, they are picked.
    """
    spare = allowed - sum(own[-1] for own in times)
    if spare <= 0:
        return [len(own) - 1 for own in times]
    sizes = [np.ceil((np.array(own) - own[-1]) * _STEPS / spare).astype(int) for own in times]
    least, picks = np.zeros(_STEPS + 1), []
    for own_sizes, own_errors in zip(sizes, errors, strict=True):
        before = np.arange(_STEPS + 1) - own_sizes[:, np.newaxis]
        totals = np.where(before >= 0, least[before.clip(0)], np.inf) + np.c_[own_errors]
        least = totals.min(axis=0)
        picks.append(totals.argmin(axis=0))
    left, chosen = _STEPS, []
    for own_sizes, pick in zip(sizes[::-1], picks[::-1], strict=True):
        chosen.append(int(pick[left]))
        left -= own_sizes[chosen[-1]]
    return chosen[::-1]
