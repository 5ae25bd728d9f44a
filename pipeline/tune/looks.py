"""Spending what is left of a convolutional classifier's budget on a first look."""

from pipeline.graph.files import load_model
from pipeline.passes.chain import apply_passes
from pipeline.passes.first_look import FirstLook
from pipeline.passes.first_look.network import find_network
from pipeline.passes.optimize.rewrite import Decline
from pipeline.tune.layers import search_layers
from pipeline.tune.trials import Trial, Trials

# The same loss buys more speed in a first look than in the last layers in int8.
_BUDGET_BEFORE = 0.4
# The pass chooses on other samples than the candidates are measured on.
_AIM = 0.95
_ATTEMPTS = 3


def search_looks(trials: Trials, start: Trial, max_drop: float) -> None:
    """Try a first look with the rest of the budget, and with less if the samples speak against it.

    ``start`` is the recipe's own model.
    """
    if any(isinstance(item, FirstLook) for item in start.passes) or not _suits(trials, start):
        return
    is_exact = start.risk.steady_fraction <= _BUDGET_BEFORE
    base = start if is_exact else search_layers(trials, start, _BUDGET_BEFORE)
    drop = round(max_drop * (_AIM - base.risk.steady_fraction), 2)
    for _ in range(_ATTEMPTS if drop > 0 else 0):
        trials.require_time()
        passes = [*base.passes, FirstLook(max_drop=drop)]
        if apply_passes(passes, trials.context)[-1].result.declined:
            return
        trial = trials.attempt(f"a first look for {drop:g} points", passes)
        # The scores of a smaller image differ however sure it is, so no margin mends their error.
        if trial.is_accurate or trial.risk.is_output_error:
            return
        drop /= 2


def _suits(trials: Trials, start: Trial) -> bool:
    if not (trials.scorer.task.is_classifier and trials.scorer.has_predictions):
        return False
    try:
        find_network(load_model(start.artifacts[-1].model_path))
    except Decline:
        return False
    return True
