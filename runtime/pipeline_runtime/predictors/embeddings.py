"""A vector for each text or image."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline_runtime.batching import MASK, Arrays, Batch, first, zero_padding
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import as_text, text_columns
from pipeline_runtime.modalities.text import tokenize
from pipeline_runtime.predictors.base import Predictor
from pipeline_runtime.predictors.results import Answer

POOLED = ("image_embeds", "pooler_output")


class TextEmbedder(Predictor):
    def pre_process_input(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        """Yield a sample for each text of the row."""
        for name in text_columns(rows, setting.options):
            yield tokenize(tokenizer, setting, as_text(rows[0][name])), None

    def scored_outputs(self, names: Sequence[str]) -> Sequence[str]:
        return [name for name in names if name in (names[0], "sentence_embedding")]

    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        """Return the model's own sentence vector, or else the mean of its real tokens."""
        vectors = outputs.get("sentence_embedding", first(outputs))
        if vectors.ndim == 3:
            mask = batch.arrays.get(MASK, np.ones(vectors.shape[:2]))
            vectors = zero_padding(vectors, mask).sum(axis=1) / mask.sum(
                axis=1, keepdims=True
            ).clip(1)
        return {"embedding": vectors}

    def result(self, answer: Answer) -> np.ndarray:
        # A view would keep the outputs of its whole batch alive.
        vectors = np.concatenate([first(outputs) for outputs in answer.outputs])
        return vectors[0] if len(vectors) == 1 else vectors


class Retriever(TextEmbedder):
    def pre_process_input(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        prompted = replace(setting, prompt=setting.prompt or "document")
        return super().pre_process_input(rows, tokenizer, prompted)


class ImageEmbedder(Predictor):
    def scored_outputs(self, names: Sequence[str]) -> Sequence[str]:
        return [name for name in POOLED if name in names][:1] or names[:1]

    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        (name,) = self.scored_outputs(list(outputs))
        return {name: as_vectors(outputs[name])}

    def result(self, answer: Answer) -> np.ndarray:
        return answer.main.copy()


def as_vectors(output: Any) -> Any:
    """Return a transformer's first token, or the mean of a map of features, in torch or NumPy."""
    return output[:, 0] if output.ndim == 3 else output.mean((2, 3)) if output.ndim == 4 else output
