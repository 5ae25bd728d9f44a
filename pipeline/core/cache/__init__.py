"""Folders keyed by everything that went into them, and checked before every use."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout

from pipeline.core.cache import manifest
from pipeline.core.disk import passing_lock, writing_to
from pipeline.core.errors import PipelineError
from pipeline.core.fingerprint import digest
from pipeline.core.progress import say

_MAKE_ROOM = "Free some space, as `pipeline cache prune --cache DIR` does, or use another cache."


class Cache:
    def __init__(self, root: Path) -> None:
        try:
            root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PipelineError(f"cannot use {root} as the cache: {error.strerror}") from error
        if not os.access(root, os.W_OK):
            raise PipelineError(f"cannot use {root} as the cache: you may not write in it")
        self.root = root
        self.used: set[Path] = set()
        """The entries that have been asked for."""
        self._verified: set[Path] = set()

    def has(self, stage: str, ingredients: Any) -> bool:
        folder = self.root / stage / digest(ingredients)
        with self._locked(folder):
            return self._is_whole(folder)

    def entry(
        self, stage: str, ingredients: Any, build: Callable[[Path], object], quiet: bool = False
    ) -> Path:
        """The entry's folder, named by its key. ``build`` fills it if no earlier run has."""
        return self.entry_at(self.root / stage / digest(ingredients), build, quiet)

    def entry_at(self, folder: Path, build: Callable[[Path], object], quiet: bool = True) -> Path:
        with self._locked(folder):
            # What a killed run left.
            shutil.rmtree(folder.with_suffix(".draft"), ignore_errors=True)
            if not self._is_whole(folder):
                self._build(folder, build)
            elif not quiet and folder not in self.used:
                say(f"{folder.parent.name}: cached", style="dim")
        self.used.add(folder)
        return folder

    @contextmanager
    def _locked(self, folder: Path) -> Iterator[None]:
        stage = folder.parent
        if stage.parent != self.root or not stage.name.isidentifier():
            raise PipelineError(f"{folder} is not a place in the cache {self.root}")
        if not manifest.KEY.fullmatch(folder.name):
            raise PipelineError(f"{folder.name!r} is not a cache key")
        lock = folder.with_suffix(".lock")
        with ExitStack() as stack:
            with writing_to(self.root, _MAKE_ROOM):
                stage.mkdir(exist_ok=True)
                try:
                    stack.enter_context(passing_lock(lock, timeout=1))
                except Timeout:
                    say(f"{stage.name}: waiting for another run", style="dim")
                    stack.enter_context(passing_lock(lock))
            yield

    def _is_whole(self, folder: Path) -> bool:
        """The content is read once in a run."""
        if folder not in self._verified and manifest.matches(folder):
            self._verified.add(folder)
        return folder in self._verified and manifest.mark_used(folder)

    def _build(self, folder: Path, build: Callable[[Path], object]) -> None:
        draft = folder.with_suffix(".draft")
        try:
            with writing_to(self.root, _MAKE_ROOM):
                draft.mkdir()
                build(draft)
                manifest.write(draft)
                folder.mkdir(exist_ok=True)
                # One by one, so that a file that someone else put in a damaged entry stays.
                for file in sorted(draft.iterdir(), key=lambda file: file.name != manifest.FILE):
                    file.replace(folder / file.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        manifest.mark_used(folder)
        self._verified.add(folder)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content), encoding="utf-8")
