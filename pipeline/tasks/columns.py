"""Finding a task's columns among a source's, where that is unambiguous."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.core.errors import PipelineError, listing, suggestion
from pipeline.data.columns import LABEL_COLUMNS, find_column, plain, require_column
from pipeline.data.options import DataOptions
from pipeline.hooks.faults import kind_of
from pipeline.tasks.base import Setting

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
# What sentence-transformers looks for in a model's config.
_DOCUMENT_PROMPTS = ["document", "passage", "corpus"]


class Token(NamedTuple):
    """One token of a window on a text."""

    place: int
    word: int
    start: int
    """Like ``end``, in the text's characters."""
    end: int
    context: int
    """How many tokens the window has on its shorter side."""


def _some_rows(rows: Any) -> list[Mapping[str, Any]]:
    """Any one of them may have an empty cell."""
    some = [rows[index] for index in range(min(len(rows), _ROWS_TO_JUDGE_BY))]
    if not isinstance(some[0], Mapping):
        raise PipelineError(f"data: expected a dict for each row, but got {kind_of(some[0])}")
    return some


def columns_with(rows: Any, fits: Callable[[Any], bool]) -> list[str]:
    some = _some_rows(rows)
    return [name for name in some[0] if any(fits(row.get(name)) for row in some)]


def label_column(
    rows: Any, setting: Setting, names: Sequence[str], fits: Callable[[Any], bool]
) -> str | None:
    if setting.options.labels == "none":
        return None
    if named := setting.options.label_column:
        return require_column(rows[0], named, "label_column")
    return find_column(columns_with(rows, fits), names)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} == {str})


def _repeats(rows: Any, column: str) -> bool:
    cells = [as_text(row.get(column)) for row in _some_rows(rows)]
    return 2 * len(set(cells)) <= len(cells)


def _columns_by_name(columns: Collection[str]) -> list[str]:
    for pair in _PAIRS:
        if len(found := [c for name in pair if (c := find_column(columns, [name]))]) == 2:
            return found
    return [single] if (single := find_column(columns, _SINGLES)) else []


def input_columns(columns: Collection[str], label: str | None) -> list[str]:
    """Those that hold a sample, by their names alone."""
    others = {*_NEVER_TEXT, *LABEL_COLUMNS, plain(label or "label")}
    return _columns_by_name(columns) or [name for name in columns if plain(name) not in others]


def text_columns(rows: Any, setting: Setting) -> list[str]:
    """One column, or a pair."""
    row = _some_rows(rows)[0]
    if named := setting.options.text_columns:
        return [require_column(row, name, "text_columns") for name in named]
    if found := _columns_by_name(row):
        return found
    others = {*_NEVER_TEXT, plain(setting.options.label_column or "label")}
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


def prompt_for(
    tokenizer: Any, options: DataOptions, name: str | None, is_first: bool = True
) -> str:
    """The recipe's, or else the model's. The second text of a pair gets only one of this name."""
    own = getattr(tokenizer, "prompts", {})
    given: dict[Any, str] = options.prompts
    if name and name not in (known := {*given, *own, "query", "document", "input"}):
        raise PipelineError(f"prompt: the model has none named {name!r}. {suggestion(name, known)}")
    names = _DOCUMENT_PROMPTS if name == "document" else [name]
    found = [given.get(name), given.get("input") if is_first else None, *map(own.get, names)]
    default = getattr(tokenizer, "default_prompt", "") if is_first else ""
    return next((text for text in found if text is not None), default)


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
    if isinstance(texts[0], str):
        texts = (prompt_for(tokenizer, setting.options, setting.prompt) + texts[0], *texts[1:])
    encoding = tokenizer(*texts, **defaults | options)
    ids, limit = encoding["input_ids"], getattr(tokenizer, "position_limit", None)
    # Of several windows, the first is the longest.
    count = len(ids[0] if ids and isinstance(ids[0], list) else ids)
    if limit and count > limit and not isinstance(length, int):
        raise PipelineError(
            f"data.max_length: the model takes at most {limit} tokens, but a text was cut to "
            f"{count}. Set it to {limit} or less."
        )
    settings = defaults | options
    most = settings["max_length"] or tokenizer.model_max_length
    if setting.doubts is None or count < most or "stride" in settings:
        return encoding
    if len(tokenizer(*texts, verbose=False)["input_ids"]) > most:
        is_limit = isinstance(length, int) or most == limit
        cure = "Split the text" if is_limit else "Split the text, or run with more data.max_length,"
        setting.doubts.append(
            f"Only {most} of its tokens were read. {cure} to have all of it read."
        )
    return encoding


def windows(tokenizer: Any, setting: Setting, text: str) -> Iterator[tuple[Any, list[Token]]]:
    """Read a text of any length in overlapping windows. Yield each one's inputs and tokens."""
    fixed = setting.model.inputs[0].shape[-1]
    length = fixed if isinstance(fixed, int) else setting.options.max_length
    # Models that were trained on sentences are poor near the end of a full window.
    stride = ((length or tokenizer.model_max_length) - tokenizer.num_special_tokens_to_add()) // 2
    options = {"return_overflowing_tokens": True, "return_offsets_mapping": True}
    found = tokenize(tokenizer, setting, text, stride=stride, **options)
    shift = len(prompt_for(tokenizer, setting.options, setting.prompt))
    for index, offsets in enumerate(found["offset_mapping"]):
        words = found.word_ids(index)
        own = [place for place, word in enumerate(words) if word is not None]
        tokens = [
            Token(place, words[place], start - shift, end - shift, min(rank, len(own) - 1 - rank))
            for rank, place in enumerate(own)
            for start, end in [offsets[place]]
            if end > shift or not shift
        ]
        yield {name: found[name][index] for name in setting.model.names}, tokens
