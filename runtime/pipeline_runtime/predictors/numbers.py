"""Models that give a few numbers for any kind of input."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline_runtime.batching import Arrays, Batch, first
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import as_text, text_columns
from pipeline_runtime.modalities.text import prompt_for, tokenize
from pipeline_runtime.predictors.base import Predictor
from pipeline_runtime.predictors.results import Answer, Ranked, each_chance, ranked


class RowPredictor(Predictor):
    """Reads the first output as one row of numbers for each sample."""

    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        name, output = next(iter(outputs.items()))
        return {name: output.reshape(len(output), -1)}


class Regressor(RowPredictor):
    def result(self, answer: Answer) -> float | list[float]:
        return answer.main.squeeze().tolist()


class MultiLabeller(RowPredictor):
    def result(self, answer: Answer) -> Ranked:
        return ranked(each_chance(answer), answer.model)


class Reranker(RowPredictor):
    takes_pairs = True

    def pre_process(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        if len(columns := text_columns(rows, setting.options)) != 2:
            raise PipelineError(
                "task: reranking needs a model with one or two classes, and a BEIR folder or "
                "pairs of texts"
            )
        prompt = prompt_for(tokenizer, setting.options, "document", is_first=False)
        for row in rows:
            query, document = (as_text(row[name]) for name in columns)
            inputs = tokenize(tokenizer, replace(setting, prompt="query"), query, prompt + document)
            yield inputs, self.label_in(row, setting.model)

    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        """Keep one score for each sample. Of two classes, the second is the relevant one."""
        scores = first(super().keep(outputs, batch))
        if scores.shape[1] > 2:
            raise PipelineError(f"task: reranking needs one score, not {scores.shape[1]}")
        return (
            {"relevance": np.diff(scores)} if scores.shape[1] == 2 else super().keep(outputs, batch)
        )

    def result(self, answer: Answer) -> float:
        return float(answer.main.item())
