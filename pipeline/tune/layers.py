"""Choosing each layer's activation scheme, and which layers stay in float.

The candidates form a ladder. On the first rung every layer has its fastest scheme. Each step up
moves the layer with the largest effect on the output to the fastest scheme that at least halves
that effect, or else to float.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from pipeline.tune.trials import Trial, Trials

Rung = dict[str, str]
"""Each layer's scheme, or ``float``."""

_FASTEST_FIRST = ("table", "static", "per_token", "per_block", "float")
# Each rung that is tried has at most this share of the last one's error.
_STRIDE = 0.5


def search_layers(trials: Trials, start: Trial, allowed_fraction: float) -> Trial:
    """Return the lowest rung that is accurate enough, or ``start`` if that is no higher."""
    index, quantizer = start.quantizer
    own = start.artifacts[index].result.schemes
    trials.require_time()
    context, parent = trials.context, start.artifacts[index - 1]
    measured = quantizer.layer_errors(parent, context, trials.scorer)
    errors: dict[str, dict[str, float]] = defaultdict(lambda: {"float": 0})
    for (name, scheme), error in measured.items():
        if name in own and (quantizer.chooses_schemes or scheme == own[name]):
            errors[name][scheme] = error
    own_error = sum(schemes.get(own[name], 0) for name, schemes in errors.items())
    # The budget's use is about proportional to the summed error, which rules out most rungs.
    fraction_per_error = start.risk.budget_fraction / max(own_error, 1e-30)
    if start.risk.budget_fraction <= allowed_fraction:
        least, most = own_error, allowed_fraction / max(fraction_per_error, 1e-30)
    else:
        least, most = 0, _STRIDE * own_error
    rungs = [rung for rung, error in ladder(errors) if least <= error <= most]
    before, after = start.passes[:index], start.passes[index + 1 :]
    candidates = [[*before, quantizer.with_schemes(_changes(rung, own)), *after] for rung in rungs]
    for number, rung in enumerate(rungs):
        trials.build_ahead(candidates[number:])
        trial = trials.attempt(_describe(rung), candidates[number])
        if trial.risk.budget_fraction <= allowed_fraction:
            return trial
    return start


def ladder(errors: Mapping[str, Mapping[str, float]]) -> Iterator[tuple[Rung, float]]:
    """Yield the rungs that are worth trying, the fastest first, each with its summed error.

    ``errors`` holds each layer's effect under each of its schemes.
    """
    rung = {name: min(schemes, key=_FASTEST_FIRST.index) for name, schemes in errors.items()}
    last = float("inf")
    while True:
        current = {name: errors[name][scheme] for name, scheme in rung.items()}
        if (total := sum(current.values())) <= _STRIDE * last:
            yield dict(rung), total
            last = total
        if not total:
            return
        worst = max(current, key=lambda name: current[name])
        better = (scheme for scheme, error in errors[worst].items() if error <= current[worst] / 2)
        rung[worst] = min(better, key=_FASTEST_FIRST.index)


def _changes(rung: Rung, own: Rung) -> Rung:
    return {
        name: scheme for name, scheme in rung.items() if scheme == "float" or scheme != own[name]
    }


def _describe(rung: Rung) -> str:
    counts = Counter(rung.values())
    return ", ".join(f"{counts[s]} {s.replace('_', '-')}" for s in _FASTEST_FIRST if counts[s])
