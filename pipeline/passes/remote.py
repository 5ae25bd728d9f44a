"""Applying passes on a cluster's workers.

A worker gets the cache entries that the passes start from, and returns those that they made. Keys
depend on content alone, so the driver then finds every pass cached.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from pipeline.cluster.files import Files, read_files, write_files
from pipeline.core.cache import Cache
from pipeline.data.batches import Data
from pipeline.passes.base import Context, Pass
from pipeline.passes.chain import apply_passes

if TYPE_CHECKING:
    from pipeline.cluster.workers import Workers


def start_passes(
    workers: "Workers", passes: Sequence[Pass], context: Context
) -> Callable[[], None]:
    """Start the passes on a worker, and return a function that waits and caches their results.

    The export is done here, where the model's code is.
    """
    cache = context.cache
    apply_passes(passes[:1], context)
    cached = _ReadOnly(cache.root, cache.completed)
    with suppress(_Missing):
        apply_passes(passes, replace(context, cache=cached))
        return lambda: None
    shared = {stage for item in passes for stage in item.reuses}
    needed = cached.used | {folder for folder in cache.used if folder.parent.name in shared}
    needed |= {folder for data in _data(context).values() for folder in data.store.folders}
    entries = {folder.relative_to(cache.root): workers.send(folder) for folder in needed}
    own, signature = context.model, context.model.signature(cache)
    model: Any = SimpleNamespace(
        name=own.name, fingerprint=own.fingerprint, signature=lambda cache: signature
    )
    task = workers.submit(_apply, passes, replace(context, model=model), entries, cache.completed)

    def finish() -> None:
        made, completed = workers.result(task)
        for place, files in made.items():
            cache.entry_at(cache.root / place, partial(write_files, files))
        cache.completed.update(completed | cache.completed)

    return finish


def _data(context: Context) -> dict[str, Data]:
    return {name: field for name, field in vars(context).items() if isinstance(field, Data)}


class _Missing(Exception):
    pass


class _ReadOnly(Cache):
    def entry(self, stage: str, ingredients: Any, *_: Any, **__: Any) -> Path:
        if not self.has(stage, ingredients):
            raise _Missing
        return super().entry(stage, ingredients, lambda folder: None, quiet=True)


def _apply(
    passes: Sequence[Pass],
    context: Context,
    entries: dict[Path, Files],
    completed: dict[str, str],
) -> tuple[dict[Path, Files], dict[str, str]]:
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cache = Cache(Path(folder), completed)
        for place, files in entries.items():
            write_files(files, cache.root / place)
        moved: dict[str, Any] = {
            name: replace(data, store=data.store.moved(context.cache.root, cache.root))
            for name, data in _data(context).items()
        }
        apply_passes(passes, replace(context, cache=cache, **moved))
        made = {entry.relative_to(cache.root) for entry in cache.used} - entries.keys()
        return {place: read_files(cache.root / place) for place in made}, completed
