"""Recordings in a folder, with their transcripts in tables beside them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import datasets
import soundfile
from rapidfuzz.fuzz import ratio

from pipeline.data.options import DataOptions
from pipeline.data.sources.listed import PART, Listing, Medium, Row, listed_splits, needs_header
from pipeline.data.sources.splits import Split
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.audio import AudioReader
from pipeline_runtime.modalities.columns import TRANSCRIPT_COLUMNS, find_column
from pipeline_runtime.preprocessing.sound import ROUNDING_SECONDS, segment_path

_FILE_COLUMNS = ("file_name", "audio", "path", "file", "audio_filepath", "audio_path", "file_path")
_START_COLUMNS = ("start", "start_time", "begin", "begin_time", "start_seconds", "start_sec")
_END_COLUMNS = ("end", "end_time", "stop", "stop_time", "end_seconds", "end_sec")
_AUDIO = "audio"

_ALIKE = 80
"""How alike two columns of the same transcripts are at least, in percent."""


def audio_splits(
    root: Path, files: Iterable[Path], tables: Sequence[Path], named: set[str], options: DataOptions
) -> dict[str, Split]:
    """Read a folder of recordings. ``named`` holds the split names that the recipe uses."""

    def finish(found: Listing) -> list[Row]:
        rows, column, table = found.rows, found.file_column, found.table
        if not (found.has_header or options.label_column):
            rows = _with_transcripts(rows, column, table)
        return _with_segments(rows, column, table)

    texts = (*TRANSCRIPT_COLUMNS, options.label_column or "text")
    medium = Medium(
        "recording", _AUDIO, datasets.Audio(), AudioReader.suffixes, _FILE_COLUMNS, texts, finish
    )
    return listed_splits(root, files, tables, named, medium)


def _with_transcripts(rows: list[Row], files: str, table: Path) -> list[Row]:
    """Name the transcripts' column in a table that has no header, where that is beyond doubt."""
    names = [name for name in rows[0] if name not in (files, _AUDIO)]
    others = {name: [row[name] for row in rows[:100]] for name in names}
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
        raise needs_header(table, "file_name,text,offset,duration")
    return [
        {files: row[files], "text": row[kept[-1]] if kept else None, _AUDIO: row[_AUDIO]}
        for row in rows
    ]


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
    return [row | {PART: segment_path(row[_AUDIO], *span(row))} for row in rows]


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
