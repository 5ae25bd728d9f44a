"""Folders keyed by everything that went into them, and checked before every use."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout

from pipeline.core.cache import manifest
from pipeline.core.disk import passing_lock, remove_folder, writing_to
from pipeline.core.fingerprint import UNKEYED, digest
from pipeline.core.progress import say
from pipeline_runtime.errors import PipelineError

_MAKE_ROOM = "Free some space, as `pipeline cache prune --cache DIR` does, or use another cache."


class Cache:
    def __init__(self, root: Path, completed: dict[str, str] | None = None) -> None:
        try:
            root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PipelineError(f"cannot use {root} as the cache: {error.strerror}") from error
        if not os.access(root, os.W_OK):
            raise PipelineError(f"cannot use {root} as the cache: you may not write in it")
        self.root = root
        self.used: set[Path] = set()
        """The entries that have been asked for."""
        self.completed = {} if completed is None else completed
        """The names of the entries that this run built for unkeyed ingredients, by their digest."""
        self._verified: set[Path] = set()

    def has(self, stage: str, ingredients: Any) -> bool:
        key = digest(ingredients)
        if key.startswith(UNKEYED):
            return f"{stage}/{key}" in self.completed
        with self._locked(folder := self.root / stage / key):
            return self._is_whole(folder)

    def entry(
        self, stage: str, ingredients: Any, build: Callable[[Path], object], quiet: bool = False
    ) -> Path:
        """Return the entry's folder, which ``build`` fills if no earlier run has.

        Only the files that ``build`` leaves are kept. Its subfolders are scratch space.
        If an ingredient is unkeyed, ``build`` is called once in every run.
        """
        key = digest(ingredients)
        if key.startswith(UNKEYED):
            if (place := f"{stage}/{key}") not in self.completed:
                if not quiet:
                    say(
                        f"{stage}: made in every run, since the cache cannot follow your code",
                        "dim",
                    )
                folder = self.root / stage / key.removeprefix(UNKEYED)
                self.completed[place] = self._build_by_content(folder, build)
            key, quiet = self.completed[place], True
        return self.entry_at(self.root / stage / key, build, quiet)

    def entry_at(self, folder: Path, build: Callable[[Path], object], quiet: bool = True) -> Path:
        with self._locked(folder):
            if not self._is_whole(folder):
                with self._draft(folder) as draft:
                    build(draft)
                    manifest.write(draft)
                    self._keep(draft, folder)
            elif not quiet and folder not in self.used:
                say(f"{folder.parent.name}: cached", style="dim")
        self.used.add(folder)
        return folder

    def discard(self, stage: str, ingredients: Any) -> None:
        """Remove an entry that no run will need again, if it is there."""
        with self._locked(folder := self.root / stage / digest(ingredients)):
            remove_folder(folder)
        self.used.discard(folder)
        self._verified.discard(folder)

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
            # What a killed run left.
            remove_folder(folder.with_suffix(".draft"))
            yield

    def _is_whole(self, folder: Path) -> bool:
        """Check an entry against its checksums, once in a run, and mark it as used."""
        if folder not in self._verified and manifest.matches(folder):
            self._verified.add(folder)
        return folder in self._verified and manifest.mark_used(folder)

    def _build_by_content(self, folder: Path, build: Callable[[Path], object]) -> str:
        """Build an entry, and return its name, which comes from its content.

        Later steps have that name in their keys, so they stay cached if the content is the same.
        """
        with self._locked(folder), self._draft(folder) as draft:
            build(draft)
            entry = folder.with_name(digest([folder.name, manifest.write(draft)]))
            with self._locked(entry):
                if not self._is_whole(entry):
                    self._keep(draft, entry)
        return entry.name

    @contextmanager
    def _draft(self, folder: Path) -> Iterator[Path]:
        draft = folder.with_suffix(".draft")
        try:
            with writing_to(self.root, _MAKE_ROOM):
                draft.mkdir(exist_ok=True)
                yield draft
        finally:
            remove_folder(draft)

    def _keep(self, draft: Path, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        # One by one, so that a file that someone else put in a damaged entry stays.
        files = filter(Path.is_file, draft.iterdir())
        for file in sorted(files, key=lambda file: file.name != manifest.FILE):
            file.replace(folder / file.name)
        manifest.mark_used(folder)
        self._verified.add(folder)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content), encoding="utf-8")
