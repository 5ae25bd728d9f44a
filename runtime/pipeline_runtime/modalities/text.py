"""Texts, as token ids with a mask."""

import io
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from pipeline_runtime.errors import PipelineError, failing_as, suggestion
from pipeline_runtime.modalities.base import InputOptions, ModalityName, Reader, Setting
from pipeline_runtime.modalities.columns import as_text, text_columns
from pipeline_runtime.paths import from_home

# What sentence-transformers looks for in a model's config.
_DOCUMENT_PROMPTS = ["document", "passage", "corpus"]


class Token(NamedTuple):
    """One token of a window on a text."""

    place: int
    word: int
    start: int
    """The offset of its first character in the text. ``end`` counts characters too."""
    end: int
    context: int
    """How many tokens the window has on its shorter side."""


class TextReader(Reader):
    name: ModalityName = "text"
    suffixes = (".txt", ".md")
    is_padded = True

    def row_of(self, item: Any) -> dict[str, Any]:
        texts = item if isinstance(item, tuple | list) and len(item) == 2 else [item]
        if not all(isinstance(text, str | bytes | os.PathLike) for text in texts):
            raise PipelineError(f"expected a text or a pair of texts, not {item!r:.60}")
        return dict(zip(("text", "text_pair"), map(_read, texts), strict=False))

    def samples(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        columns = text_columns(rows, setting.options)
        for row in rows:
            texts = (as_text(row[name]) for name in columns)
            yield tokenize(tokenizer, setting, *texts), row["label"]


def _read(text: str | bytes | os.PathLike[str]) -> str:
    """Return a file's text without the line break that ends it."""
    if isinstance(text, str):
        return text
    with failing_as(
        f"cannot read {'the bytes' if isinstance(text, bytes) else text} as UTF-8 text"
    ):
        content = text if isinstance(text, bytes) else from_home(text).read_bytes()
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read().removesuffix("\n")


def prompt_for(
    tokenizer: Any, options: InputOptions, name: str | None, is_first: bool = True
) -> str:
    """Return the recipe's prompt of this name, or else the model's.

    The second text of a pair gets no default prompt.
    """
    own = getattr(tokenizer, "prompts", {})
    given = options.prompts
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
