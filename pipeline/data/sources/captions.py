"""Images in a folder, with tables that give a text for each: a caption, or what the image says."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from pipeline.data.options import DataOptions
from pipeline.data.sources.listed import Listing, Medium, Row, listed_splits, needs_header
from pipeline.data.sources.splits import Split
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.columns import CAPTION_COLUMNS, plain
from pipeline_runtime.modalities.image import image_suffixes

_FILE_COLUMNS = ("file_name", "image", "path", "file", "image_path", "file_path", "image_file_name")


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
    return listed_splits(root, files, tables, named, medium)


def _with_texts(listing: Listing, names: set[str]) -> list[Row]:
    if not listing.has_header:
        raise needs_header(listing.table)
    columns = {name for row in listing.rows for name in row}
    texts = {name for name in columns if plain(name) in names}
    return [
        row | {name: _as_text(row[name], listing.table) for name in texts & row.keys()}
        for row in listing.rows
    ]


def _as_text(cell: Any, table: Path) -> Any:
    """Spell out a whole number of a JSON file. A fraction may have lost digits, as 1.50 does."""
    # pandas writes NaN for an empty cell.
    if cell != cell:
        return None
    if isinstance(cell, bool | float):
        raise PipelineError(f"data: {table}: the text {cell!r} is not a string. Put it in quotes.")
    return str(cell) if isinstance(cell, int) else cell
