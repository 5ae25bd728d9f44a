"""The output folder."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.artifact import MODEL_FILE
from pipeline.cache import read_json
from pipeline.errors import PipelineError, listing
from pipeline.models.spec import COMPANION_FILES
from pipeline.report import markdown
from pipeline.report.model import Report

REPORT_FILES = ("report.md", "report.json")

_EVERY_FILE = (MODEL_FILE, f"{MODEL_FILE}.data", *COMPANION_FILES, *REPORT_FILES)


def check_output_folder(folder: Path, model: Path) -> None:
    """Refuse, before any work, a folder where the run would overwrite the user's own files."""
    if model in (folder, folder / MODEL_FILE):
        raise PipelineError(f"output: {folder} holds the source model. Choose another folder.")
    ours = _written_earlier(folder)
    if foreign := [name for name in _EVERY_FILE if (folder / name).exists() and name not in ours]:
        raise PipelineError(
            f"output: {folder} holds {listing(foreign)}, which no earlier run wrote. "
            "Move them or choose another folder."
        )
    if not next(path for path in (folder, *folder.parents) if path.exists()).is_dir():
        raise PipelineError(f"output: {folder} is a file, or is inside one")


def write_output_folder(folder: Path, files: Sequence[Path], report: Report) -> None:
    """Everything is staged first, so that a failure leaves the previous result whole."""
    folder.mkdir(parents=True, exist_ok=True)
    stale = _written_earlier(folder) - set(report.files)
    with TemporaryDirectory(dir=folder, prefix=".staging-") as name:
        staging = Path(name)
        for file in files:
            shutil.copyfile(file, staging / file.name)
        (staging / "report.md").write_text(markdown.render(report), encoding="utf-8")
        (staging / "report.json").write_text(report.model_dump_json(indent=2), encoding="utf-8")
        for name in stale:
            (folder / name).unlink(missing_ok=True)
        # The report lists the files as ours, so it goes first: the next run can then repair.
        for name in reversed(report.files):
            (staging / name).replace(folder / name)


def _written_earlier(folder: Path) -> set[str]:
    try:
        return set(read_json(folder / "report.json")["files"]) & set(_EVERY_FILE)
    except (OSError, ValueError, KeyError, TypeError):
        return set()
