"""A model's outputs on the evaluation data, cached on disk."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pipeline.cluster import current_workers
from pipeline.core.artifact import Artifact
from pipeline.core.batching import Arrays, repeat_to
from pipeline.core.cache import Cache
from pipeline.core.errors import PipelineError
from pipeline.core.fingerprint import code_digest
from pipeline.core.progress import say, track
from pipeline.core.signature import Signature
from pipeline.data.store import Batch, Store, write_batches
from pipeline.evaluate.machine import cpu_name, gpu_name
from pipeline.evaluate.metrics import Scorer
from pipeline.hooks.faults import noting
from pipeline.runtime.session import VERSION, Session, Settings
from pipeline.tasks import TASKS
from pipeline.tasks.task import first


class Runnable(Protocol):
    def run(self, inputs: Arrays) -> Arrays: ...


def model_outputs(artifact: Artifact, scorer: Scorer, settings: Settings, cache: Cache) -> Store:
    start = functools.partial(Session, artifact.model_path, settings)
    kernels = settings.model_dump(exclude={"threads", "parallel"})
    key = [artifact.key, kernels, settings.provider != "cpu" and gpu_name()]
    title, workers = f"the {artifact.name} stage", current_workers()
    if workers and settings.provider == "cpu":
        from pipeline.evaluate.remote import remote_outputs

        shards = (replace(scorer, data=shard) for shard in scorer.data.shards())
        missing = [shard for shard in shards if not cache.has("outputs", _key(key, shard))]
        results = remote_outputs(workers, artifact, settings, missing) if missing else ()
        for shard, batches in zip(missing, results, strict=True):
            build = functools.partial(write_batches, batches=batches)
            cache.entry("outputs", _key(key, shard), build, quiet=True)
    return cached_outputs(start, key, title, scorer, cache)


def cached_outputs(
    start: Callable[[], Runnable], model_key: Any, title: str, scorer: Scorer, cache: Cache
) -> Store:
    """Shard by shard, so that an interrupted evaluation resumes."""
    shards = [replace(scorer, data=shard) for shard in scorer.data.shards()]
    keys = [_key(model_key, shard) for shard in shards]
    start = functools.cache(start)

    def entry(index: int) -> Path:
        def build(folder: Path) -> None:
            write_batches(folder, run_over_data(start(), shards[index]))

        return cache.entry("outputs", keys[index], build, quiet=True)

    missing = [index for index, key in enumerate(keys) if not cache.has("outputs", key)]
    if not missing:
        say("outputs: cached", style="dim")
    for index in track(missing, f"Evaluating {title}", len(missing)) if missing else ():
        entry(index)
    return Store(*map(entry, range(len(shards))))


def _key(model_key: Any, scorer: Scorer) -> dict[str, Any]:
    task = scorer.model.task
    return {
        "model": model_key,
        "data": scorer.data.fingerprint,
        "kept": [task, scorer.post_process is None, code_digest()],
        "positions": TASKS[task].class_labels or scorer.data.store.labels,
        # Kernels differ between CPUs, and so can their results.
        "runtime": [VERSION, cpu_name()],
    }


def run_over_data(model: Runnable, scorer: Scorer) -> Iterator[Batch]:
    done = 0
    for batch in scorer.data:
        with noting(functools.partial(scorer.batch_name, done, len(batch.labels))):
            outputs = run_batch(model, batch, scorer.model)
        yield Batch(scorer.to_store(outputs, batch), [])
        done += len(batch.labels)


def counted_outputs(model: Runnable, scorer: Scorer) -> Iterator[np.ndarray]:
    """Batch by batch, the array on which fidelity is measured, before any post-process hook."""
    keep = TASKS[scorer.model.task].keep
    return (first(keep(run_batch(model, batch, scorer.model), batch)) for batch in scorer.data)


def run_batch(model: Runnable, batch: Batch, signature: Signature) -> Arrays:
    size = len(batch.labels)
    padded = max(size, signature.fixed_batch or 0)
    outputs = model.run(repeat_to(batch.arrays, padded))
    name, main = next(iter(outputs.items()))
    outputs = {k: v for k, v in outputs.items() if isinstance(v, np.ndarray) and v.dtype != object}
    if name not in outputs:
        raise PipelineError(f"the first output, {name!r}, must be a tensor of numbers")
    if main.shape[:1] != (padded,):
        raise PipelineError(
            f"the first output, {name!r}, has shape {list(main.shape)} for {padded} "
            "samples; it must have one entry for each on axis 0"
        )
    return {k: v[:size] if v.shape[:1] == (padded,) else v for k, v in outputs.items()}
