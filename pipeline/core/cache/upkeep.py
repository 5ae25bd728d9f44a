"""Listing and pruning a cache, also while runs use it."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from pipeline.core.cache import Cache, manifest
from pipeline.core.disk import passing_lock, writing_to

_RUN_MARK = re.compile(r"\.run-(\d+)-\d+\.lock")


@dataclass(frozen=True)
class Entry:
    folder: Path
    """``<stage>/<key>``, or ``<stage>/<key>.draft`` while it is built or after a kill."""
    size_bytes: int
    used_ns: int

    @property
    def stage(self) -> str:
        return self.folder.parent.name

    @property
    def is_draft(self) -> bool:
        return self.folder.suffix == ".draft"


@contextmanager
def in_use(root: Path, since_ns: int) -> Iterator[None]:
    """Until the block ends, keep pruning away from the entries used since ``since_ns``."""
    with ExitStack() as stack:
        mark = Cache(root).root / f".run-{since_ns}-{os.getpid()}.lock"
        with writing_to(root):
            stack.enter_context(passing_lock(mark))
        yield


def list_entries(root: Path) -> list[Entry]:
    """List the entries, most recently used first. Links and other folders are left out."""
    entries = []
    for folder in root.glob("*/*/"):
        if manifest.KEY.fullmatch(folder.stem) and not folder.is_symlink():
            with suppress(FileNotFoundError):  # another process got there first
                entries += _entry(folder)
    return sorted(entries, key=lambda entry: -entry.used_ns)


def _entry(folder: Path) -> list[Entry]:
    if folder.suffix == ".draft":
        files = [file for file in folder.rglob("*") if file.is_file()]
        used = folder.stat().st_mtime_ns
    elif not folder.suffix and (files := manifest.own_files(folder)):
        used = manifest.last_used_ns(folder)
    else:
        return []
    return [Entry(folder, sum(file.lstat().st_size for file in files), used)]


def unlisted_bytes(root: Path) -> int:
    """Return the size of the files that lie in entries' folders but in no manifest."""
    total = 0
    for folder in root.glob("*/*/"):
        if manifest.KEY.fullmatch(folder.name) and not folder.is_symlink():
            with suppress(FileNotFoundError):
                others = set(folder.iterdir()) - set(manifest.own_files(folder))
                total += sum(file.lstat().st_size for file in others)
    return total


def prune(
    root: Path, older_than_days: float | None, max_bytes: float | None
) -> tuple[list[Entry], list[Entry]]:
    """Remove entries, and return those removed and those spared because a run needs them."""
    if older_than_days is None and max_bytes is None:
        max_bytes = 0
    removed: list[Entry] = []
    spared: list[Entry] = []
    total = 0
    for entry in list_entries(root):
        total += 0 if entry.is_draft else entry.size_bytes
        days = (time.time_ns() - entry.used_ns) / 86_400e9
        is_old = older_than_days is not None and days >= older_than_days
        if entry.is_draft or is_old or (max_bytes is not None and total > max_bytes):
            (removed if _remove(entry, root) else spared).append(entry)
    return removed, spared


def _remove(entry: Entry, root: Path) -> bool:
    try:
        with passing_lock(entry.folder.with_suffix(".lock"), timeout=0):
            if entry.is_draft:
                shutil.rmtree(entry.folder)
                return True
            if any(manifest.last_used_ns(entry.folder) >= start for start in _run_starts(root)):
                return False
            for file in manifest.own_files(entry.folder):
                file.unlink()
            with suppress(OSError):  # it holds someone else's files
                entry.folder.rmdir()
    except Timeout:
        return False
    except FileNotFoundError:
        pass  # another process got there first
    return True


def _run_starts(root: Path) -> Iterator[int]:
    """Yield the start time of each run under way, and clear the marks of runs that were killed."""
    for mark in root.glob(".run-*"):
        if match := _RUN_MARK.fullmatch(mark.name):
            try:
                with passing_lock(mark, timeout=0):
                    pass
            except Timeout:
                yield int(match[1])
