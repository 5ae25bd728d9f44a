"""Choosing how much each layer may lose to low-rank factorization."""

from pipeline.passes.chain import apply_passes
from pipeline.passes.factorize import Factorize
from pipeline.tune.trials import Trial, Trials

_STEP = 4
_ERRORS = tuple(5e-4 * _STEP**power for power in range(3))


def search_ranks(trials: Trials, start: Trial, allowed_fraction: float) -> Trial:
    """Return the accurate trial with the lowest ranks, or ``start`` if there is none."""
    before = start.risk.steady_fraction
    if before > allowed_fraction or any(isinstance(x, Factorize) for x in start.passes):
        return start
    best, index = start, start.quantizer[0]
    for error in _ERRORS:
        trials.require_time()
        front = [*start.passes[:index], Factorize(error=error)]
        if apply_passes(front, trials.context)[-1].result.declined:
            continue
        name = f"low ranks that lose {100 * error:g}% of a layer"
        trial = trials.attempt(name, [*front, *start.passes[index:]])
        best = trial if trial.risk.steady_fraction <= allowed_fraction else best
        # The loss grows at least as fast as the error.
        if before + _STEP * (trial.risk.steady_fraction - before) > allowed_fraction:
            break
    return best
