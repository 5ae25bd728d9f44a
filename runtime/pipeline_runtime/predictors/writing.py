"""The text that a model generates. Its runner gives the new tokens as the only output."""

from collections.abc import Iterator, Mapping
from typing import Any

from pipeline_runtime.batching import MASK, Arrays, first
from pipeline_runtime.errors import PipelineError, failing_as, listing
from pipeline_runtime.generation.rules import NO_TOKEN
from pipeline_runtime.generation.text import continuation
from pipeline_runtime.modalities.base import InputOptions, Setting
from pipeline_runtime.modalities.columns import as_text, text_columns
from pipeline_runtime.modalities.text import prompt_for, tokenize
from pipeline_runtime.predictors.base import Predictor
from pipeline_runtime.predictors.results import Answer


class TextWriter(Predictor):
    decodes_tokens = True

    def result(self, answer: Answer) -> str:
        texts = (answer.decode(_tokens(outputs)).strip() for outputs in answer.outputs)
        return " ".join(filter(None, texts))


class Translator(TextWriter):
    def pre_process_input(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        (row,) = rows = with_languages_as_columns(rows)
        columns = source_columns(rows, setting.options)
        yield tokenize(tokenizer, setting, " ".join(as_text(row[name]) for name in columns)), None


class LanguageModel(TextWriter):
    def pre_process_input(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        """Prepare a text, or a dict with the ``messages`` of a chat. Neither is ever cut."""
        if not (chat := rows[0].get("messages")):
            text = as_text(rows[0][text_columns(rows, setting.options)[0]])
            text = prompt_for(tokenizer, setting.options, setting.prompt) + text
            chat = tokenizer.chat_template and [{"role": "user", "content": text}]
        with failing_as("the tokenizer cannot prepare it"):
            if chat:
                text = tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, tokenize=False
                )
            found = tokenizer(text, add_special_tokens=not chat, truncation=False, verbose=False)
        if not (ids := found["input_ids"] or [tokenizer.bos_token_id]) or None in ids:
            raise PipelineError("expected a text to go on from, but it is empty")
        yield {"input_ids": ids, MASK: [1] * len(ids)}, None

    def result(self, answer: Answer) -> str:
        """Return a chat's reply, or a text's continuation with any space that joins the two."""
        written, is_text = _tokens(answer.outputs[0]), "input_ids" not in answer.row
        if is_text and (answer.row.get("messages") or answer.processor.chat_template):
            return answer.decode(written)
        prompt = answer.samples[0].arrays["input_ids"][0].tolist()
        return continuation(answer.decode(prompt), answer.decode(prompt + written))


def _tokens(outputs: Arrays) -> list[int]:
    return [token for token in first(outputs)[0].tolist() if token != NO_TOKEN]


def with_languages_as_columns(rows: Any) -> Any:
    """Spread out the dict in which hub datasets hold the two languages of a pair."""
    if isinstance(rows[0], Mapping) and isinstance(rows[0].get("translation"), Mapping):
        return [{**row, **row["translation"], "translation": None} for row in rows]
    return rows


def source_columns(rows: Any, options: InputOptions) -> list[str]:
    """Return the columns to translate, which never include the reference in the label's column."""
    columns, target = text_columns(rows, options), options.label_column
    if len(columns) > 1 and not (target or options.text_columns):
        raise PipelineError(
            f"data: one of {listing(columns)} may be the reference. Name the input in "
            "data.text_columns, and the reference in data.label_column."
        )
    return [name for name in columns if name != target]
