"""Which layers four bits would harm most, measured at the model's output.

A layer's own noise says little here: in SmolLM2 it is nearly the same for all, and their harm
differs a hundredfold.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pipeline.core.cache import Cache
from pipeline.data.batches import Data
from pipeline.graph.weights import is_large, weight_bytes
from pipeline.passes.quantize.guard.check import NoiseCheck
from pipeline.passes.quantize.plan import Plan, quantized
from pipeline.passes.quantize.ranking import attribute_error
from pipeline.passes.quantize.sensitivity import SensitivityModel, Variant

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
    graph = plan.model.graph
    fewest = 1 if is_large(graph) else _FEWEST_SAMPLES
    count = int(np.clip(_SAMPLE_BYTES // weight_bytes(graph), fewest, _MOST_SAMPLES))
    check = NoiseCheck(plan.model, data, count, min_snr_db=0)
    variants = [(x.layer.name, x.input.scheme) for x in narrow]
    model = SensitivityModel(plan, data, cache, variants, check.open)

    def measure(some: Sequence[Variant]) -> float:
        return float(check.multiples(model.with_rounded(some)).mean())

    harms = attribute_error(model.variants, measure)
    return neediest({name: harm for (name, _), harm in harms.items()}, sizes)


def neediest(harms: Mapping[str, float], sizes: Mapping[str, int]) -> list[str]:
    room, needy = _MOST_SHARE * sum(sizes.values()), set()
    harm_left, size_left = sum(harms.values()), sum(sizes[name] for name in harms)
    for name in sorted(harms, key=lambda name: -harms[name] / sizes[name]):
        harm, size = harms[name], sizes[name]
        usual = (harm_left - harm) / max(size_left - size, 1)
        if size <= room and harm > _NEED * usual * size:
            room, harm_left, size_left = room - size, harm_left - harm, size_left - size
            needy.add(name)
    return [name for name in harms if name in needy]
