"""A decoder-only language model, scored by its perplexity on texts."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.registry import Registry
from pipeline.modalities.text import Texts
from pipeline.tasks.generative import (
    LOG_CHANCES,
    GenerativeTask,
    choices_in,
    without_logits,
)
from pipeline.tasks.metrics import Metric
from pipeline.tasks.scores import Case, Scores, Statistic, evidence_row
from pipeline_runtime.batching import Batch
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import as_text, text_columns
from pipeline_runtime.modalities.text import tokenize
from pipeline_runtime.predictors.writing import LanguageModel
from pipeline_runtime.signature import Signature

_PERPLEXITY = Metric(
    name="perplexity", title="Perplexity", style=".2f", higher_is_better=False, is_relative=True
)
_LEAST_LOG_CHANCE = -100


@Registry.register_task("text-generation")
class TextGeneration(LanguageModel, GenerativeTask):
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
        columns, length = text_columns(rows, setting.options), setting.options.max_length
        length = length or setting.model.passage_length
        for row in rows:
            text = "\n".join(as_text(row[name]) for name in columns)
            encoding = tokenize(tokenizer, setting, text, max_length=length)
            # One token leaves nothing to predict.
            if len(encoding["input_ids"]) > 1:
                yield encoding, None

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        light = without_logits(batches)
        rows = (row[~np.isnan(row)] for batch in light for row in batch.arrays[LOG_CHANCES])
        table = np.array([(x.clip(_LEAST_LOG_CHANCE).sum(dtype=float), len(x)) for x in rows])
        cases = [Case((index,), None, int(count)) for index, count in enumerate(table[:, 1])]
        statistics = {"perplexity": self.main_statistic(table)}
        return Scores(choices_in(light), statistics, (table[:, 0], table[:, 1]), cases)

    def main_statistic(self, table: np.ndarray) -> Statistic:
        """Return the perplexity of rows that hold a text's log probability and token count."""
        return Statistic(lambda rows: np.exp(-rows[:, 0].sum() / rows[:, 1].sum()), table, "smooth")
