"""Applying passes on a cluster's workers.

A worker gets the cache entries that the passes start from, and returns those that they made. Keys
depend on content alone, so the driver then finds every pass cached.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from pipeline.cluster.workers import Files, Workers, read, write
from pipeline.core.cache import Cache
from pipeline.passes.chain import Context, Pass, apply_passes

_STARTING_POINTS = {"export", "optimize", "custom", "calibration", "plans"}


def start_passes(workers: Workers, passes: Sequence[Pass], context: Context) -> Callable[[], None]:
    """Exports here, where the model's code is. The result waits for the rest, and caches it."""
    cache = context.cache
    apply_passes(passes[:1], context)
    if _is_cached(passes, context):
        return lambda: None
    needed = {folder for folder in cache.used if folder.parent.name in _STARTING_POINTS}
    needed |= context.calibration.store.folders if context.calibration else set()
    entries = {folder.relative_to(cache.root): workers.send(folder) for folder in needed}
    own, signature = context.model, context.model.signature(cache)
    model: Any = SimpleNamespace(
        name=own.name, fingerprint=own.fingerprint, signature=lambda cache: signature
    )
    task = workers.submit(_apply, passes, replace(context, model=model), entries)

    def finish() -> None:
        for place, files in workers.result(task).items():
            cache.entry_at(cache.root / place, partial(write, files))

    return finish


class _Missing(Exception):
    pass


class _ReadOnly(Cache):
    def entry(self, stage: str, ingredients: Any, *_: Any, **__: Any) -> Path:
        if not self.has(stage, ingredients):
            raise _Missing
        return super().entry(stage, ingredients, lambda folder: None, quiet=True)


def _is_cached(passes: Sequence[Pass], context: Context) -> bool:
    """Also marks the cached passes as used, so that a worker starts after them."""
    cache = _ReadOnly(context.cache.root)
    cache.used = context.cache.used
    try:
        return bool(apply_passes(passes, replace(context, cache=cache)))
    except _Missing:
        return False


def _apply(
    passes: Sequence[Pass], context: Context, entries: dict[Path, Files]
) -> dict[Path, Files]:
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cache, data = Cache(Path(folder)), context.calibration
        for place, files in entries.items():
            write(files, cache.root / place)
        data = data and replace(data, store=data.store.moved(context.cache.root, cache.root))
        apply_passes(passes, replace(context, calibration=data, cache=cache))
        made = {entry.relative_to(cache.root) for entry in cache.used} - entries.keys()
        return {place: read(cache.root / place) for place in made}
