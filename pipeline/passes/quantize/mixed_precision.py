"""Which layers four bits would harm most, measured at the model's output.

A layer's own noise says little here: in SmolLM2 it is nearly the same for all, and their harm
differs a hundredfold.
"""

from collections.abc import Callable, Mapping

import numpy as np

from pipeline.core.cache import Cache
from pipeline.core.progress import track
from pipeline.data.batches import Data
from pipeline.graph.files import weight_bytes
from pipeline.passes.quantize.guard.check import Check
from pipeline.passes.quantize.plan import Plan, quantized
from pipeline.passes.quantize.sensitivity import SensitivityModel

# A layer needs eight bits if each of its weights does this many times the harm of the others.
_NEED = 2.0
_MOST_SHARE = 0.25
# Each layer costs one run on this many samples: fewer, the larger the model.
_SAMPLE_BYTES, _FEWEST_SAMPLES, _MOST_SAMPLES = 2**30, 2, 16


def needing_eight_bits(draft: Callable[[], Plan], data: Data, cache: Cache) -> list[str]:
    plan = draft()
    narrow = [x for x in quantized(plan.linears) if x.weights.bits < 8]
    sizes = {x.layer.name: x.layer.matrix.size for x in narrow}
    if not sizes:
        return []
    for linear in plan.linears:
        linear.rounding = "nearest"
    count = int(np.clip(_SAMPLE_BYTES // weight_bytes(plan.model), _FEWEST_SAMPLES, _MOST_SAMPLES))
    check = Check(plan.model, data, count, min_snr_db=0)
    variants = [(x.layer.name, x.input.scheme) for x in narrow]
    model = SensitivityModel(plan, data, cache, variants, check.open)
    harms = {
        variant[0]: float(check.multiples(model.session, 1, **model.switches([variant])).mean())
        for variant in track(model.variants, "Measuring layers", len(model.variants))
    }
    return neediest(harms, sizes)


def neediest(harms: Mapping[str, float], sizes: Mapping[str, int]) -> list[str]:
    rest, room = dict(harms), _MOST_SHARE * sum(sizes.values())
    for name in sorted(harms, key=lambda name: -harms[name] / sizes[name]):
        others = [other for other in rest if other != name]
        usual = sum(map(rest.__getitem__, others)) / max(sum(map(sizes.__getitem__, others)), 1)
        if sizes[name] <= room and harms[name] > _NEED * usual * sizes[name]:
            room -= sizes[name]
            del rest[name]
    return [name for name in harms if name not in rest]
