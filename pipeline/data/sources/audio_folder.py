"""Recordings in a folder, with their transcripts in tables beside them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import datasets
import pyarrow as pa
import soundfile
from rapidfuzz.fuzz import ratio

from pipeline.data.options import DataOptions
from pipeline.data.sampling import split_in_name
from pipeline.data.sources.delimited import Delimited
from pipeline.data.sources.splits import DatasetSplit, Split
from pipeline.data.sources.tables import as_columns, read_rows
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.audio import AudioReader
from pipeline_runtime.modalities.columns import TRANSCRIPT_COLUMNS, find_column
from pipeline_runtime.preprocessing.sound import ROUNDING_SECONDS, segment_path

_FILE_COLUMNS = ("file_name", "audio", "path", "file", "audio_filepath", "audio_path", "file_path")
_START_COLUMNS = ("start", "start_time", "begin", "begin_time", "start_seconds", "start_sec")
_END_COLUMNS = ("end", "end_time", "stop", "stop_time", "end_seconds", "end_sec")
_AUDIO, _SEGMENT, _UNSPLIT = "audio", "\0segment", "all"

_ALIKE = 80
"""How alike two columns of the same transcripts are at least, in percent."""
Row = dict[str, Any]


def audio_splits(
    root: Path, files: Iterable[Path], tables: Sequence[Path], named: set[str], options: DataOptions
) -> dict[str, Split]:
    """Read a folder of recordings. ``named`` holds the split names that the recipe uses."""
    files, by_name = list(files), defaultdict(list)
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
        for row in _listed(table, by_name, options, notes):
            stated = Path(str(row.get(find_column(row, ["split"]) or "") or ""))
            rows[split_of(root / stated, table, row[_AUDIO].parent)].append(row)
    listed, described = {row[_AUDIO] for part in rows.values() for row in part}, set(rows)
    unlisted = []
    for file in (file for file in files if file not in listed):
        if (split := split_of(file.parent)) in described or (described and split == _UNSPLIT):
            unlisted.append(str(file.relative_to(root)))
        else:
            rows[split].append({_AUDIO: file})
    if unlisted:
        notes.append(f"No table lists these recordings, which were left out: {listing(unlisted)}.")
    return {name: _split(part, root, notes) for name, part in rows.items()}


def _listed(
    table: Path, by_name: Mapping[str, list[Path]], options: DataOptions, notes: list[str]
) -> list[Row]:
    """Return a table's rows with their files under ``audio``, or none if it lists no recording."""

    def located(cell: Any) -> Path | None:
        """Find a recording by its path from the table, or by its name with or without a suffix."""
        path = table.parent / PurePath(str(cell).replace("\\", "/"))
        if path.suffix.lower() in AudioReader.suffixes and len(path.name) < 256 and path.is_file():
            return path
        below = [x for x in by_name.get(path.name.casefold(), ()) if table.parent in x.parents]
        # A file in another folder may have the same name, and other words.
        is_bare = path.parent == table.parent
        fitting = [x for x in below if is_bare or x.parent.name == path.parent.name]
        return fitting[0] if len(fitting) == 1 else None

    reader = Delimited((*_FILE_COLUMNS, *TRANSCRIPT_COLUMNS, options.label_column or "text"))
    is_needed = table.stem.lower() == "metadata"
    try:
        rows = read_rows(table, reader)
    except PipelineError:
        if is_needed or table.suffix.lower() != ".json":
            raise
        return []
    columns = list(rows[0]) if rows else []
    if any(map(located, columns)):
        raise PipelineError(f"data: {table} needs a header, such as file_name,text")
    hits = {name: sum(bool(located(row.get(name))) for row in rows[:100]) for name in columns}
    usual = find_column([name for name in columns if hits[name]], _FILE_COLUMNS)
    column = usual or max(columns, key=hits.__getitem__, default=None)
    if column is None or not hits[column]:
        if is_needed:
            raise PipelineError(f"data: no column of {table} names a recording beside it")
        notes.append(f"{table.name} names no recording, and was not used.")
        return []
    notes += [f"In {table.name}, {note}." for note in reader.notes]
    rows = [row for row in rows if row.get(column) not in (None, "")]
    if not (reader.has_header or options.label_column):
        rows = _with_transcripts(rows, column, table)
    found = [
        {name: cell for name, cell in row.items() if name.casefold() != _AUDIO}
        | {_AUDIO: located(row[column]) or table.parent / str(row[column])}
        for row in rows
    ]
    return _with_segments(found, column, table)


def _with_transcripts(rows: list[Row], files: str, table: Path) -> list[Row]:
    """Name the transcripts' column in a table that has no header, where that is beyond doubt."""
    others = {name: [row[name] for row in rows[:100]] for name in rows[0] if name != files}
    texts = {name: [*map(str, x)] for name, x in others.items() if str in map(type, x)}
    longest = max(texts.values(), key=lambda cells: sum(map(len, cells)), default=[])

    def is_speaker(cells: list[str]) -> bool:
        is_code = all(re.fullmatch(r"\S*\d\S*", cell) for cell in cells)
        return cells is not longest and (is_code or 2 * len(set(cells)) <= len(cells))

    # LJSpeech has each transcript twice, and spells the numbers out in the second.
    kept = [name for name, cells in texts.items() if not is_speaker(cells)]
    are_alike = all(ratio(" ".join(texts[name]), " ".join(longest)) > _ALIKE for name in kept)
    may_be_times = len(others) - len(texts) > 1
    if may_be_times or not are_alike:
        raise PipelineError(f"data: {table} needs a header, such as file_name,text,offset,duration")
    return [{files: row[files], "text": row[kept[-1]] if kept else None} for row in rows]


def _with_segments(rows: list[Row], files: str, table: Path) -> list[Row]:
    """Give a row the part of its recording that it is about, if it says which."""
    columns = dict.fromkeys(name for row in rows for name in row)
    offset, length = find_column(columns, ["offset"]), find_column(columns, ["duration"])
    start, end = offset or find_column(columns, _START_COLUMNS), find_column(columns, _END_COLUMNS)

    def span(row: Row) -> tuple[float, float | None]:
        first, last, seconds = (_seconds(row, name, table) for name in (start, end, length))
        return first or 0, (first or 0) + seconds if seconds else last

    is_shared = len({row[_AUDIO] for row in rows}) < len(rows)
    # NeMo reads only a manifest's duration of a file, also where there is no offset.
    has_times = start or (length and files == "audio_filepath")
    if not (offset or (start and is_shared) or (has_times and _lie_inside(rows[:100], span))):
        _require_one_transcript(rows, table)
        return rows
    return [row | {_SEGMENT: segment_path(row[_AUDIO], *span(row))} for row in rows]


def _lie_inside(rows: list[Row], span: Callable[[Row], tuple[float, float | None]]) -> bool:
    """Tell whether the rows' times mark parts of their recordings.

    Beside clips that are cut already, a start and an end only say where each came from.
    """
    try:
        spans = [(*span(row), soundfile.info(row[_AUDIO]).duration) for row in rows]
    except (PipelineError, soundfile.LibsndfileError):
        return False
    spare = [(first, whole - (last or whole)) for first, last, whole in spans]
    fit = all(after > -ROUNDING_SECONDS for _, after in spare)
    return fit and any(before + after > ROUNDING_SECONDS for before, after in spare)


def _seconds(row: Row, column: str | None, table: Path) -> float | None:
    # pandas writes NaN for an empty cell.
    if (cell := row.get(column or "")) in (None, "") or cell != cell:
        return None
    with suppress(TypeError, ValueError):
        if 0 <= float(str(cell)) < math.inf:
            return float(str(cell))
    raise PipelineError(f"data: {table}: {column} must be a number of seconds, not {cell!r:.40}")


def _require_one_transcript(rows: list[Row], table: Path) -> None:
    """Refuse rows that must be segments, but do not say where those lie."""
    texts = defaultdict(set)
    for row in rows:
        texts[row[_AUDIO]].add(str(row.get(find_column(row, TRANSCRIPT_COLUMNS) or "")))
    if 2 * len(shared := [file.name for file in texts if len(texts[file]) > 1]) > len(texts):
        raise PipelineError(
            f"data: {table} gives {listing(shared, limit=3)} several transcripts each. If they are "
            "segments, give each row its offset and duration in seconds."
        )


def _split(rows: list[Row], root: Path, notes: Sequence[str]) -> Split:
    files = [{"bytes": None, "path": str(row.pop(_SEGMENT, row.pop(_AUDIO)))} for row in rows]
    columns = {_AUDIO: pa.array(files, datasets.Audio.pa_type), **as_columns(rows, [root])}
    table = pa.table(columns)
    features = datasets.Features.from_arrow_schema(table.schema) | {_AUDIO: datasets.Audio()}
    info = datasets.DatasetInfo(features=datasets.Features(features))
    return DatasetSplit(datasets.Dataset(table, info), notes)
