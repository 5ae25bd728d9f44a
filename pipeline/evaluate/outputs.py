"""A model's outputs on the evaluation data, cached on disk."""

import functools
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pipeline.cluster import current_workers
from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.core.fingerprint import code_digest
from pipeline.core.progress import say, track
from pipeline.data.store import Store, write_batches
from pipeline.evaluate.inference import run_over_data
from pipeline.evaluate.machine import cpu_name, gpu_name
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.remote import remote_outputs
from pipeline.sessions import Settings, session_for
from pipeline_runtime.runners import Runnable
from pipeline_runtime.sessions.session import VERSION, Session


def session_outputs(
    artifact: Artifact,
    scorer: Scorer,
    settings: Settings,
    cache: Cache,
    start: Callable[[], Runnable] | None = None,
) -> Store:
    """Run the main graph in a session, or whatever else ``start`` opens."""
    is_random = scorer.model.is_random
    can_be_shared = start is None and not is_random and settings.target.is_default
    opener = _repeatable if is_random else session_for
    start = start or functools.partial(opener, artifact.model_path, settings)
    kernels = settings.model_dump(exclude={"threads", "parallel"})
    key = [artifact.key, kernels, settings.target.is_gpu and gpu_name()]
    key += [] if settings.target.uses_onnxruntime else [version(settings.target.runtime)]
    title, workers = f"the {artifact.name} stage", current_workers()
    if workers and can_be_shared:
        shards = (replace(scorer, data=shard) for shard in scorer.data.shards())
        missing = [shard for shard in shards if not cache.has("outputs", _key(key, shard))]
        results = remote_outputs(workers, artifact, settings, missing) if missing else ()
        for shard, batches in zip(missing, results, strict=True):
            build = functools.partial(write_batches, batches=batches)
            cache.entry("outputs", _key(key, shard), build, quiet=True)
    return cached_outputs(start, key, title, scorer, cache)


def _repeatable(path: Path, settings: Settings) -> Session:
    from pipeline.graph.files import load_model
    from pipeline.graph.probe import open_session

    return open_session(load_model(path), [], True, settings)


def cached_outputs(
    start: Callable[[], Runnable], model_key: Any, title: str, scorer: Scorer, cache: Cache
) -> Store:
    """Return a model's outputs, cached shard by shard so that an interrupted run resumes."""
    shards = [replace(scorer, data=shard) for shard in scorer.data.shards()]
    keys = [_key(model_key, shard) for shard in shards]
    # A seeded operator's numbers depend on how many its session has drawn before.
    start = start if scorer.model.is_random else functools.cache(start)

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
    task = scorer.task
    return {
        "model": model_key,
        "data": scorer.data.fingerprint,
        "kept": [task.fingerprint, scorer.post_process is None, code_digest()],
        "signature": scorer.model.model_dump(include={"generation"}),
        "positions": task.label_rule.is_class or scorer.data.store.labels,
        # Kernels differ between CPUs, and so can their results.
        "runtime": [VERSION, cpu_name()],
    }
