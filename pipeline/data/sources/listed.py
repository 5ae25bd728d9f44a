"""Recordings or images in a folder, with tables beside them that name the files."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import datasets
import pyarrow as pa

from pipeline.data.sampling import split_in_name
from pipeline.data.sources.delimited import Delimited
from pipeline.data.sources.splits import DatasetSplit, Split
from pipeline.data.sources.tables import as_columns, read_rows
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.columns import find_column

PART = "\0part"
"""The key of a row's path, if the row is about a part of its file."""
_UNSPLIT = "all"

Row = dict[str, Any]


@dataclass(frozen=True)
class Listing:
    """The rows of one table. Each has the path of its file under the medium's column."""

    table: Path
    rows: list[Row]
    file_column: str
    has_header: bool


@dataclass(frozen=True)
class Medium:
    """A kind of file that tables list."""

    noun: str
    column: str
    """The column that a split holds the files in."""
    feature: Any
    suffixes: Collection[str]
    file_columns: Sequence[str]
    text_columns: Sequence[str]
    """The columns whose cells stay text, whatever they look like."""
    finish: Callable[[Listing], list[Row]]


def listed_splits(
    root: Path, files: Iterable[Path], tables: Sequence[Path], named: set[str], medium: Medium
) -> dict[str, Split]:
    """Read a folder's files and tables. ``named`` holds the split names that the recipe uses."""
    files, by_name, column = list(files), defaultdict(list), medium.column
    for file in files:
        for name in {file.name.casefold(), file.stem.casefold()}:
            by_name[name].append(file)

    def split_of(*paths: Path) -> str:
        inside = (path.relative_to(root) for path in paths if path.is_relative_to(root))
        parts = [Path(part) for path in inside for part in path.parts]
        found = (x.stem if x.stem in named else split_in_name(x) for x in parts)
        return next(filter(None, found), _UNSPLIT)

    rows: dict[str, list[Row]] = defaultdict(list)
    notes: list[str] = []
    for table in tables:
        for row in _listed(table, by_name, medium, notes):
            stated = Path(str(row.get(find_column(row, ["split"]) or "") or ""))
            rows[split_of(root / stated, table, row[column].parent)].append(row)
    listed, described = {row[column] for part in rows.values() for row in part}, set(rows)
    unlisted = []
    for file in (file for file in files if file not in listed):
        if (split := split_of(file.parent)) in described or (described and split == _UNSPLIT):
            unlisted.append(str(file.relative_to(root)))
        else:
            rows[split].append({column: file})
    if unlisted:
        names = listing(unlisted)
        notes.append(f"No table lists these {medium.noun}s, which were left out: {names}.")
    return {name: _split(part, root, medium, notes) for name, part in rows.items()}


def needs_header(table: Path, example: str = "file_name,text") -> PipelineError:
    return PipelineError(f"data: {table} needs a header, such as {example}")


def _listed(
    table: Path, by_name: Mapping[str, list[Path]], medium: Medium, notes: list[str]
) -> list[Row]:
    """Return a table's rows with the paths of their files, or none if it lists no file."""

    def located(cell: Any) -> Path | None:
        """Find a file by its path from the table, or by its name with or without a suffix."""
        path = table.parent / PurePath(str(cell).replace("\\", "/"))
        if path.suffix.lower() in medium.suffixes and len(path.name) < 256 and path.is_file():
            return path
        below = [x for x in by_name.get(path.name.casefold(), ()) if table.parent in x.parents]
        # A file in another folder may have the same name, and other words.
        is_bare = path.parent == table.parent
        fitting = [x for x in below if is_bare or x.parent.name == path.parent.name]
        return fitting[0] if len(fitting) == 1 else None

    reader = Delimited((*medium.file_columns, *medium.text_columns))
    is_needed = table.stem.lower() == "metadata"
    try:
        rows = read_rows(table, reader)
    except PipelineError:
        if is_needed or table.suffix.lower() != ".json":
            raise
        return []
    columns = list(rows[0]) if rows else []
    # Below a real header, a file may happen to be called text.png.
    if any(map(located, columns)) and not find_column(columns, medium.file_columns):
        raise needs_header(table)
    hits = {name: sum(bool(located(row.get(name))) for row in rows[:100]) for name in columns}
    usual = find_column([name for name in columns if hits[name]], medium.file_columns)
    column = usual or max(columns, key=hits.__getitem__, default=None)
    if column is None or not hits[column]:
        if is_needed:
            raise PipelineError(f"data: no column of {table} names any {medium.noun} beside it")
        notes.append(f"{table.name} names no {medium.noun}, and was not used.")
        return []
    notes += [f"In {table.name}, {note}." for note in reader.notes]
    found = [
        {name: cell for name, cell in row.items() if name.casefold() != medium.column}
        | {medium.column: located(row[column]) or table.parent / str(row[column])}
        for row in rows
        if row.get(column) not in (None, "")
    ]
    return medium.finish(Listing(table, found, column, reader.has_header))


def _split(rows: list[Row], root: Path, medium: Medium, notes: Sequence[str]) -> Split:
    column, feature = medium.column, medium.feature
    files = [{"bytes": None, "path": str(row.pop(PART, row.pop(column)))} for row in rows]
    table = pa.table({column: pa.array(files, feature.pa_type), **as_columns(rows, [root])})
    features = datasets.Features.from_arrow_schema(table.schema) | {column: feature}
    info = datasets.DatasetInfo(features=datasets.Features(features))
    return DatasetSplit(datasets.Dataset(table, info), notes)
