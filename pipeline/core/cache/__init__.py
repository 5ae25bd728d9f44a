"""Folders keyed by everything that went into them, and checked before every use."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import Timeout

from pipeline.core import own_code
from pipeline.core.cache import manifest
from pipeline.core.disk import passing_lock, remove_folder, writing_to
from pipeline.core.fingerprint import OF_OWN_CODE, digest
from pipeline.core.progress import say
from pipeline_runtime.errors import PipelineError

_MAKE_ROOM = "Free some space, as `pipeline cache prune --cache DIR` does, or use another cache."
_IMPORTS_FILE = "imports.json"
_HALF = 16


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
        self.completed: dict[str, str] = {}
        """For an entry that the user's code makes: its whole key, under that of its ingredients."""
        self._verified: set[Path] = set()
        # A hook may add to it, but only in the runs that call the hook.
        self._search_path = list(map(str, sys.path))

    def has(self, stage: str, ingredients: Any) -> bool:
        folder = self.root / stage / digest(ingredients)
        with self._locked(folder):
            return self._found(folder) is not None

    def entry(
        self, stage: str, ingredients: Any, build: Callable[[Path], object], quiet: bool = False
    ) -> Path:
        """Return the entry's folder, which ``build`` fills if no earlier run has.

        Only the files that ``build`` leaves are kept. Its subfolders are scratch space.
        """
        folder = self.root / stage / digest(ingredients)
        if folder.name in OF_OWN_CODE:
            with self._locked(folder):
                if not (found := self._found(folder)):
                    found, quiet = self._build_noting_imports(folder, build), True
            folder = found
        return self.entry_at(folder, build, quiet)

    def entry_at(self, folder: Path, build: Callable[[Path], object], quiet: bool = True) -> Path:
        with self._locked(folder):
            if not self._is_whole(folder):
                with self._draft(folder) as draft:
                    build(draft)
                    self._keep(draft, folder)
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
            # What a killed run left.
            remove_folder(folder.with_suffix(".draft"))
            yield

    def _is_whole(self, folder: Path) -> bool:
        """The content is read once in a run."""
        if folder not in self._verified and manifest.matches(folder):
            self._verified.add(folder)
        return folder in self._verified and manifest.mark_used(folder)

    def _found(self, folder: Path) -> Path | None:
        """Only running the user's code shows what it imports, so its entries list that themselves.

        Half of such a key is from the ingredients, and half from the listed files.
        """
        if folder.name in OF_OWN_CODE and folder.name not in self.completed:
            for file in sorted(folder.parent.glob(f"{folder.name[:_HALF]}*/{_IMPORTS_FILE}")):
                with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged list
                    key = self._whole_key(folder, read_json(file))
                    if key == file.parent.name and self._is_whole(file.parent):
                        self.completed[folder.name] = key
                        break
        folder = folder.with_name(self.completed.get(folder.name, folder.name))
        return folder if self._is_whole(folder) else None

    def _whole_key(self, folder: Path, loaded: dict[str, list[str]]) -> str:
        state = json.dumps([folder.name, own_code.present_state(loaded, self._search_path)])
        return folder.name[:_HALF] + xxhash.xxh3_64_hexdigest(state.encode())

    def _build_noting_imports(self, folder: Path, build: Callable[[Path], object]) -> Path:
        with self._draft(folder) as draft:
            build(draft)
            write_json(draft / _IMPORTS_FILE, loaded := own_code.loaded_so_far(self._search_path))
            self.completed[folder.name] = self._whole_key(folder, loaded)
            with self._locked(entry := folder.with_name(self.completed[folder.name])):
                self._keep(draft, entry)
        return entry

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
        manifest.write(draft)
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
