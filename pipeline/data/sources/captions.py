"""Images in a folder, with tables that give a text for each: a caption, or what the image says."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import datasets

from pipeline.data.options import DataOptions
from pipeline.data.sources.listed import Listing, Medium, Row, listed_splits, needs_header
from pipeline.data.sources.splits import Split
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.columns import CAPTION_COLUMNS, LABEL_COLUMNS, find_column, plain
from pipeline_runtime.modalities.image import image_suffixes

_FILE_COLUMNS = ("file_name", "image", "path", "file", "image_path", "file_path", "image_file_name")
_LONGEST_PATH = 4096
_WITHOUT_LABELS = "set data.labels to 'none' to measure agreement only"


def captioned_splits(
    root: Path, files: Iterable[Path], tables: Sequence[Path], named: set[str], options: DataOptions
) -> dict[str, Split]:
    """Read a folder into rows that have an ``image``, and the other columns of its table."""
    own = filter(None, (options.label_column, *(options.text_columns or ())))
    texts = (*CAPTION_COLUMNS, *own)
    finish = partial(_with_texts, names={*map(plain, texts)})
    medium = Medium(
        "image", "image", datasets.Image(), image_suffixes(), _FILE_COLUMNS, texts, finish
    )
    splits = listed_splits(root, files, tables, named, medium)
    if _wants_usual_texts(options):
        _refuse_unknown_columns(splits.values(), root)
    return splits


def refuse_text_files(images: Iterable[Path], texts: Iterable[Path], options: DataOptions) -> None:
    """Refuse a text file that is named after an image or lists one, since it would go unread."""
    if not _wants_usual_texts(options):
        return
    stems = {image.stem for image in images}
    for file in texts:
        with file.open(encoding="utf-8-sig", errors="replace") as lines:
            first = re.split(r"[\s,;|]", lines.readline(_LONGEST_PATH).strip())[0]
        if stems & {file.stem, Path(file.stem).stem, PureWindowsPath(first).stem}:
            raise PipelineError(
                f"data: {file} seems to hold the text of an image, but only tables are read. Put "
                f"the texts in a metadata.csv of file_name and text, or {_WITHOUT_LABELS}."
            )


def _wants_usual_texts(options: DataOptions) -> bool:
    is_named = options.label_column or options.text_columns or options.pre_process
    return options.labels != "none" and not is_named


def _refuse_unknown_columns(splits: Iterable[Split], root: Path) -> None:
    """Refuse tables whose texts have no usual name, since no accuracy would be measured."""
    known = {*map(plain, (*_FILE_COLUMNS, "split"))}
    for split in splits:
        others = [name for name in split.columns if plain(name) not in known]
        if others and not find_column(others, (*CAPTION_COLUMNS, *LABEL_COLUMNS)):
            raise PipelineError(
                f"data: the table in {root} has no column named text or caption. Set "
                f"data.label_column to the one of {listing(others)} that holds the texts, or "
                f"{_WITHOUT_LABELS}."
            )


def _with_texts(listed: Listing, names: set[str]) -> list[Row]:
    if not listed.has_header:
        raise needs_header(listed.table)
    columns = {name for row in listed.rows for name in row}
    texts = {name for name in columns if plain(name) in names}
    return [
        row | {name: _as_text(row[name], listed.table) for name in texts & row.keys()}
        for row in listed.rows
    ]


def _as_text(cell: Any, table: Path) -> Any:
    """Spell out a whole number of a JSON file. A fraction may have lost digits, as 1.50 does."""
    # pandas writes NaN for an empty cell.
    if cell != cell:
        return None
    if isinstance(cell, bool | float):
        raise PipelineError(f"data: {table}: the text {cell!r} is not a string. Put it in quotes.")
    return str(cell) if isinstance(cell, int) else cell
