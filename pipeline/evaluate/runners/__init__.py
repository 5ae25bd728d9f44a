"""How a model's graphs are run, for calibration, evaluation, timing and tuning.

A run asks the model's runner, and so never needs to know whether the model generates.
"""

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.data.store import Store
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.runners.autoregressive import Autoregressive
from pipeline.evaluate.runners.base import Runner
from pipeline.evaluate.runners.two_towers import TwoTowers
from pipeline.sessions import Settings
from pipeline_runtime.signature import RunnerName, Signature

RUNNERS: dict[RunnerName, type[Runner]] = {
    "single_call": Runner,
    "autoregressive": Autoregressive,
    "two_towers": TwoTowers,
}


def runner_of(model: Signature) -> Runner:
    return RUNNERS[model.runner](model)


def model_outputs(artifact: Artifact, scorer: Scorer, settings: Settings, cache: Cache) -> Store:
    """Return a model's outputs on the scorer's data, from the cache if possible."""
    return runner_of(scorer.model).outputs(artifact, scorer, settings, cache)
