"""Finding a row's columns, whatever the letter case, spaces and separators of their names."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from pipeline_runtime.errors import PipelineError, kind_of, listing, suggestion
from pipeline_runtime.modalities.base import InputOptions

LABEL_COLUMNS = ("label", "labels", "target", "class", "cls")
TRANSCRIPT_COLUMNS = (
    *("text", "transcription", "transcript", "sentence", "normalized_text", "raw_transcription"),
    *("target_text", "reference"),
)
CAPTION_COLUMNS = (*TRANSCRIPT_COLUMNS, "caption", "captions", "ground_truth", "words", "label")
"""The usual names of the column that holds an image's text."""
MASK_COLUMNS = (
    *("mask", "masks", "label", "labels", "annotation", "segmentation", "segmentation_map"),
    *("segmentation_mask", "seg", "target", "gt"),
)
_PAIRS = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "question", "text")),
    *((f"{stem}a", f"{stem}b") for stem in ("sentence", "text")),
    ("text", "textpair"),
    ("premise", "hypothesis"),
    ("question", "context"),
    ("question", "sentence"),
    ("query", "passage"),
)
_SINGLES = ("text", "sentence", "tokens", "words")
_NEVER_TEXT = {
    "id",
    "idx",
    "index",
    "guid",
    "label",
    "labels",
    "labeltext",
    "score",
    "sentiment",
    "split",
    "answers",
}
_ROWS_TO_JUDGE_BY = 20


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", str(name).casefold())


def find_column(columns: Collection[str], names: Iterable[str]) -> str | None:
    """Return the column that matches the earliest of ``names``, or ``None``."""
    for name in names:
        alike = [name] if name in columns else [c for c in columns if plain(c) == plain(name)]
        if alike:
            return alike[0]
    return None


def require_column(columns: Collection[str], name: str, field: str) -> str:
    if (found := find_column(columns, [name])) is None:
        advice = suggestion(name, map(str, columns))
        raise PipelineError(f"data.{field}: there is no column {name!r}. {advice}")
    return found


def _some_rows(rows: Any) -> list[Mapping[str, Any]]:
    """Return the first few rows, since any single one may have an empty cell."""
    some = [rows[index] for index in range(min(len(rows), _ROWS_TO_JUDGE_BY))]
    if not isinstance(some[0], Mapping):
        raise PipelineError(f"data: expected a dict for each row, but got {kind_of(some[0])}")
    return some


def columns_with(rows: Any, fits: Callable[[Any], bool]) -> list[str]:
    some = _some_rows(rows)
    return [name for name in some[0] if any(fits(row.get(name)) for row in some)]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} == {str})


def _repeats(rows: Any, column: str) -> bool:
    cells = [as_text(row.get(column)) for row in _some_rows(rows)]
    return 2 * len(set(cells)) <= len(cells)


@lru_cache
def columns_by_name(*columns: str) -> list[str]:
    for pair in _PAIRS:
        if len(found := [c for name in pair if (c := find_column(columns, [name]))]) == 2:
            return found
    return [single] if (single := find_column(columns, _SINGLES)) else []


def input_columns(columns: Collection[str], label: str | None) -> list[str]:
    """Return the columns that hold a sample's inputs, judging by their names alone."""
    others = {*_NEVER_TEXT, *LABEL_COLUMNS, plain(label or "label")}
    return columns_by_name(*columns) or [name for name in columns if plain(name) not in others]


def text_columns(rows: Any, options: InputOptions) -> list[str]:
    """Return the column that holds the text, or the two that hold a pair."""
    row = _some_rows(rows)[0]
    if named := options.text_columns:
        return [require_column(row, name, "text_columns") for name in named]
    if found := columns_by_name(*row):
        return found
    others = {*_NEVER_TEXT, plain(options.label_column or "label")}
    candidates = [name for name in columns_with(rows, _is_text) if plain(name) not in others]
    prose = columns_with(rows, lambda value: _is_text(value) and " " in as_text(value))
    # A few words that repeat are classes. Other single words may be ids, or half of a pair.
    candidates = [c for c in candidates if c in prose or not _repeats(rows, c)] or candidates
    if len(candidates) == 1 or (len(candidates) == 2 and set(candidates) <= set(prose)):
        return candidates
    raise PipelineError(f"data.text_columns: cannot tell which of {listing(row)} hold the text")


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(value)
    # pandas writes NaN for an empty text.
    return "" if value is None or value != value else str(value)
