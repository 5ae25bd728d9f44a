"""The files of a local source."""

import os
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from pipeline.core.cache import manifest
from pipeline.core.fingerprint import digest, listing_digest
from pipeline_runtime.errors import PipelineError

_FILES_AT_ONCE = 1000
_SYSTEM_FOLDERS = ("__", "lost+found", "System Volume Information", "$RECYCLE.BIN")


def visible_files(path: Path, ignored: Collection[Path]) -> Iterator[Path]:
    """Yield the files that are not hidden, in order. Links are followed unless they lead up."""
    return _files_in(path, ignored, [path.resolve()]) if path.is_dir() else iter([path])


def _files_in(folder: Path, ignored: Collection[Path], above: list[Path]) -> Iterator[Path]:
    try:
        with os.scandir(folder) as entries:
            names = sorted((e.name, e.is_file(follow_symlinks=False)) for e in entries)
    except OSError as error:
        raise PipelineError(f"data: cannot list {folder}: {error.strerror}") from error
    if len(above) > 1 and _is_a_runs(folder, {name for name, _ in names}):
        return
    for name, is_file in names:
        path = folder / name
        if name.startswith("."):
            continue
        if is_file or (not path.is_dir() and (path.suffix or path.exists())):
            yield path
        elif not path.exists():
            # It may stand for a class or a whole split.
            raise PipelineError(f"data: the link {path} leads nowhere")
        elif path not in ignored and not name.startswith(_SYSTEM_FOLDERS):
            real = path.resolve()
            if not any(outer.is_relative_to(real) for outer in above):
                yield from _files_in(path, ignored, [*above, real])


def _is_a_runs(folder: Path, names: set[str]) -> bool:
    """Tell whether a folder is a run's output or a cache entry that lies among the data."""
    if manifest.KEY.fullmatch(folder.stem):
        return manifest.FILE in names or folder.suffix == ".draft"
    return {"report.md", "report.html"} <= names and bool(
        names & {"report.json", "comparison.json"}
    )


def files_fingerprint(path: Path, ignored: Collection[Path]) -> str:
    files, parts = visible_files(path, ignored), list[object]()
    while some := list(islice(files, _FILES_AT_ONCE)):
        try:
            parts.append(listing_digest(some))
        except OSError:
            # A link that leads nowhere is reported only if it is read.
            parts.append([listing_digest(filter(Path.exists, some)), some])
    return digest(parts)
