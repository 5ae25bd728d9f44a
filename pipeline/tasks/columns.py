"""Finding a task's columns among a source's, where that is unambiguous."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pipeline.errors import PipelineError, listing, suggestion
from pipeline.tasks.task import Setting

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
_NEVER_TEXT = {"id", "idx", "index", "guid", "label", "labels", "labeltext", "split", "answers"}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def find_column(
    row: Mapping[str, Any], names: Iterable[str], fits: Callable[[Any], bool] = lambda value: True
) -> str | None:
    """The first of ``names`` that the row has, whatever its letter case and separators."""
    columns = {_plain(name): name for name in row if fits(row[name])}
    return next((columns[_plain(name)] for name in names if _plain(name) in columns), None)


def require_column(row: Mapping[str, Any], name: str, field: str) -> str:
    if name not in row:
        raise PipelineError(f"data.{field}: there is no column {name!r}. {suggestion(name, row)}")
    return name


def label_column(
    row: Mapping[str, Any], setting: Setting, names: Sequence[str], fits: Callable[[Any], bool]
) -> str | None:
    if setting.options.labels == "none":
        return None
    named = setting.options.label_column
    return require_column(row, named, "label_column") if named else find_column(row, names, fits)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} == {str})


def text_columns(rows: Any, setting: Setting) -> list[str]:
    """One column, or a pair."""
    row = rows[0]
    if named := setting.options.text_columns:
        return [require_column(row, name, "text_columns") for name in named]
    for pair in _PAIRS:
        if len(found := [c for name in pair if (c := find_column(row, [name]))]) == 2:
            return found
    if single := find_column(row, _SINGLES):
        return [single]
    candidates = [
        name
        for name, value in row.items()
        if _is_text(value)
        and _plain(name) not in _NEVER_TEXT
        and name != setting.options.label_column
    ]
    some = [rows[index] for index in range(min(len(rows), 20))]
    prose = [name for name in candidates if any(" " in as_text(row[name]) for row in some)]
    # A column of single words beside one of sentences may be an id or a label in words.
    if len(candidates) == 1 or (len(candidates) == 2 and prose == candidates):
        return candidates
    raise PipelineError(f"data.text_columns: cannot tell which of {listing(row)} hold the text")


def as_text(value: Any) -> str:
    return " ".join(value) if isinstance(value, list) else "" if value is None else str(value)


def tokenize(tokenizer: Any, setting: Setting, *texts: Any, **options: Any) -> Any:
    defaults: dict[str, Any] = {
        "truncation": True,
        "max_length": setting.options.max_length,
        "return_attention_mask": True,
        "return_token_type_ids": "token_type_ids" in setting.model.names,
    }
    if isinstance(length := setting.model.inputs[0].shape[-1], int):
        defaults |= {"max_length": length, "padding": "max_length"}
        options.pop("max_length", None)
    return tokenizer(*texts, **defaults | options)
