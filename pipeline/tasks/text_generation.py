"""A decoder-only language model, scored by its perplexity on texts."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.core.batching import MASK
from pipeline.core.errors import PipelineError, failing_as
from pipeline.core.signature import Signature
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.data.store import Batch
from pipeline.hooks.registry import Registry
from pipeline.modalities.text import Texts
from pipeline.runtime.text import continuation
from pipeline.tasks.base import Setting
from pipeline.tasks.columns import as_text, prompt_for, text_columns, tokenize
from pipeline.tasks.generative import (
    LOG_CHANCES,
    TOKENS,
    GenerativeTask,
    choices_in,
    texts_in,
    unpadded,
    without_logits,
)
from pipeline.tasks.metrics import Metric
from pipeline.tasks.results import Answer
from pipeline.tasks.scores import Case, Scores, Statistic, evidence_row

_PERPLEXITY = Metric(
    name="perplexity", title="Perplexity", style=".2f", higher_is_better=False, is_relative=True
)
_LEAST_LOG_CHANCE = -100


@Registry.register_task("text-generation")
class TextGeneration(GenerativeTask):
    aliases = ("language-modelling", "language-modeling", "causal-lm")
    modality = Texts()
    metrics = (_PERPLEXITY,)
    label_rule = LabelRule("anything: a text is its own label", lambda *_: True)
    hub_task = "text-generation"
    optimum = "ORTModelForCausalLM", "logits"
    can_be_cut = True
    # A sample is hundreds of steps, which cost far less side by side.
    usual_sizes: Mapping[str, int] = {"calibration": 32, "evaluation": 64, "batch_size": 16}
    advice = ("Plain text will do, as train.txt and validation.txt. A point is 1% of perplexity.",)
    stored_types = str, int, evidence_row(2)

    def pre_process(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        assert setting.model.generation
        columns, length = text_columns(rows, setting), setting.options.max_length
        length = length or setting.model.generation.passage_length
        for row in rows:
            text = "\n".join(as_text(row[name]) for name in columns)
            encoding = tokenize(tokenizer, setting, text, max_length=length)
            # One token leaves nothing to predict.
            if len(encoding["input_ids"]) > 1:
                yield encoding, None

    def pre_process_input(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        """Prepare a text, or a dict with the ``messages`` of a chat. Neither is ever cut."""
        if not (chat := rows[0].get("messages")):
            text = as_text(rows[0][text_columns(rows, setting)[0]])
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
        outputs, tokenizer = answer.outputs[0], answer.processor
        is_text = "input_ids" not in answer.row
        if is_text and (answer.row.get("messages") or tokenizer.chat_template):
            return next(texts_in(outputs))
        prompt = answer.samples[0].arrays["input_ids"][0].tolist()
        texts = prompt, prompt + unpadded(outputs[TOKENS][0])
        return continuation(*(tokenizer.decode(x, skip_special_tokens=True) for x in texts))

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        light = without_logits(batches)
        rows = (row[~np.isnan(row)] for batch in light for row in batch.arrays[LOG_CHANCES])
        table = np.array([(x.clip(_LEAST_LOG_CHANCE).sum(dtype=float), len(x)) for x in rows])
        cases = [Case((index,), None, int(count)) for index, count in enumerate(table[:, 1])]
        statistics = {"perplexity": self.main_statistic(table)}
        return Scores(choices_in(light), statistics, (table[:, 0], table[:, 1]), cases)

    def main_statistic(self, table: np.ndarray) -> Statistic:
        """Each row holds the log of a text's probability, and its count of tokens."""
        return Statistic(lambda rows: np.exp(-rows[:, 0].sum() / rows[:, 1].sum()), table, "smooth")
