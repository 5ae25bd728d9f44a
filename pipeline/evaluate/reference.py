"""The outputs that every stage is measured against."""

from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.core.memory import release_memory
from pipeline.data.store import Store
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.outputs import cached_outputs
from pipeline.evaluate.runners import model_outputs, runner_of
from pipeline.models.spec import ModelSpec
from pipeline.sessions import Settings
from pipeline_runtime.batching import Arrays
from pipeline_runtime.errors import PipelineError

_CHECKED_SAMPLES = 8
_TOLERANCE = 1e-2
# Sums in another order stay below this, and TF32 does not.
_BETWEEN_PROVIDERS = 1e-4
# The share of a map's pixels whose two best classes may tie within float32's rounding.
_TIED_PIXELS = 1e-4


@dataclass(frozen=True)
class Reference:
    outputs: Store
    export_error: float | None
    """The export's error against PyTorch, or ``None`` for a model that came as an ONNX file."""
    is_pytorch: bool = False


def matches_the_cpu(export: Artifact, scorer: Scorer, settings: Settings, cache: Cache) -> bool:
    """Tell whether the export gives the CPU's outputs on a few samples under these settings."""
    few = replace(scorer, data=scorer.data.head(_CHECKED_SAMPLES))
    expected = model_outputs(export, few, Settings.suiting(threads=settings.threads), cache)
    try:
        found = model_outputs(export, few, settings, cache)
    except PipelineError:
        return False
    pairs = zip(expected, found, strict=True)
    return all(_error(x.arrays, y.arrays) <= _BETWEEN_PROVIDERS for x, y in pairs)


def find_reference(
    model: ModelSpec, export: Artifact, scorer: Scorer, settings: Settings, cache: Cache
) -> Reference:
    """Return the export's outputs, or PyTorch's if real samples show that the two differ.

    The export was checked on synthetic inputs, which may miss the branches that real ones take.
    The first few real ones are tried and the longest, or all where the exporter sees no branches.
    """
    exported = model_outputs(export, scorer, settings, cache)
    # A model of several calls was checked call by call as it was exported.
    if not (model.is_pytorch and runner_of(scorer.model).takes_one_call):
        return Reference(exported, None)

    def pytorch(samples: Scorer) -> Store:
        outputs = cached_outputs(
            lambda: _Eager(model), [export.key, "PyTorch"], "PyTorch", samples, cache
        )
        release_memory()
        return outputs

    data = scorer.data if export.result.may_miss_branches else scorer.data.head(_CHECKED_SAMPLES)
    few = replace(scorer, data=data, post_process=None)
    # With a post-process hook, the export's outputs were stored whole.
    kept = few.to_store if scorer.post_process else lambda outputs, batch: outputs
    error = max(
        _error(expected.arrays, kept(actual.arrays, batch))
        for expected, actual, batch in zip(pytorch(few), exported, few.data, strict=False)
    )
    sizes = [sum(map(prod, shapes.values())) for shapes in scorer.data.store.shapes()]
    if (index := sizes.index(max(sizes))) >= len(data.store):
        store = scorer.data.store.part(slice(index, index + 1))
        longest = replace(few, data=replace(data, store=store))
        pair = pytorch(longest), model_outputs(export, longest, settings, cache)
        error = max(error, _error(*(outputs[0].arrays for outputs in pair)))
    if error <= _TOLERANCE:
        return Reference(exported, error)
    return Reference(pytorch(scorer), min(error, 1e9), is_pytorch=True)


def _error(expected: Arrays, actual: Arrays) -> float:
    """Return the largest relative error, leaving out maps of classes that differ only by ties."""
    from pipeline.graph.probe import relative_error

    def is_tied(old: np.ndarray, new: np.ndarray) -> bool:
        is_map = old.dtype.kind in "iu" and old.ndim > 2 and old.shape == new.shape
        return bool(is_map and np.count_nonzero(old != new) <= _TIED_PIXELS * old.size)

    return relative_error({k: x for k, x in expected.items() if not is_tied(x, actual[k])}, actual)


class _Eager:
    def __init__(self, model: ModelSpec) -> None:
        source = model.load()
        assert not isinstance(source, Path)
        source.module.eval()
        self._source = source

    def run(self, inputs: Arrays) -> Arrays:
        import torch

        with torch.no_grad():
            tensors = {name: torch.tensor(inputs[name]) for name in self._source.example}
            return {name: tensor.numpy() for name, tensor in self._source.call(tensors).items()}
