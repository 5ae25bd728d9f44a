"""Replacing some of a folder's files, all of them or none.

The new files are staged inside the folder. A plan, written last, commits the change: without it
the next writer discards what was staged, and with it the next writer finishes the moves.
"""

import json
import os
import shutil
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.core.cache import read_json
from pipeline.core.disk import passing_lock, remove_folder, writing_to
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.manifest import UNFINISHED_PLAN

_STAGING, _PLAN = UNFINISHED_PLAN.split("/")
Contents = Mapping[str, str | Path | None]
"""Under each file's relative path: its text, the file to copy, or ``None`` to remove it."""


@contextmanager
def replacing(
    folder: Path, known: Container[str], name: str = _STAGING
) -> Iterator[Callable[[Contents], None]]:
    """Hold the folder against other writers. Only ``known`` paths are ever written or removed.

    Files are staged in the subfolder ``name``. One that is built there is moved, and not copied.
    """
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with passing_lock(folder / f"{name}.lock"):
            _settle(staging := folder / name, known)
            try:
                yield lambda contents: _replace(staging, contents, known)
            finally:
                # After Ctrl-C too, the folder is left wholly old or wholly new.
                _settle(staging, known)


def finish_replacing(folder: Path, known: Container[str]) -> None:
    """Complete the replacement that a killed run had committed to."""
    if (folder / _STAGING / _PLAN).exists():
        with replacing(folder, known):
            pass


def _replace(staging: Path, contents: Contents, known: Container[str]) -> None:
    folder = staging.parent
    for name in contents:
        if (folder / name).is_dir():
            raise PipelineError(f"output: {folder / name} is a folder. Move it, and run again.")
    staging.mkdir(exist_ok=True)
    for number, content in enumerate(contents.values()):
        if content is not None:
            _stage(content, staging / str(number))
    plan = [(name, content is not None) for name, content in contents.items()]
    for parent in {(folder / name).parent for name, stays in plan if stays}:
        parent.mkdir(parents=True, exist_ok=True)
    _stage(json.dumps(plan), staging / "draft")
    (staging / "draft").replace(staging / _PLAN)
    _settle(staging, known)


def _stage(content: str | Path, target: Path) -> None:
    if isinstance(content, Path) and content.is_relative_to(target.parent):
        content.replace(target)
    elif isinstance(content, Path):
        shutil.copyfile(content, target)
    else:
        target.write_text(content, encoding="utf-8")
    # Some file systems admit only now that they are full.
    with target.open("rb+") as file:
        os.fsync(file.fileno())


def _settle(staging: Path, known: Container[str]) -> None:
    folder, plan = staging.parent, staging / _PLAN
    try:
        moves = read_json(plan)
    except (FileNotFoundError, ValueError):
        moves = []
    for number, (name, stays) in enumerate(moves):
        if name not in known:
            continue
        if stays:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # moved already
                (staging / str(number)).replace(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
            for subfolder in Path(name).parents[:-1]:
                with suppress(OSError):  # it still holds files
                    (folder / subfolder).rmdir()
    plan.unlink(missing_ok=True)
    remove_folder(staging)
