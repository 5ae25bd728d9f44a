"""What the tasks of generating models share: the outputs that evaluation gives them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pipeline.tasks.base import Task
from pipeline_runtime.batching import Arrays, Batch
from pipeline_runtime.generation.text import Decode
from pipeline_runtime.predictors.writing import TextWriter
from pipeline_runtime.signature import Role

# Each has a row for each sample, filled up with NaN.
CHOICES = "choices"
"""The likeliest token at each position, where both models were given the same tokens before it."""
LOG_CHANCES = "log_chances"
"""Of each token of a given text but the first."""
TOKENS = "tokens"
"""What the model generates by itself."""
TEXT = "text"
"""The bytes of their text."""


def as_rows(rows: Iterable[Any]) -> np.ndarray:
    items = [np.array([*row], np.float32) for row in rows]
    width = max(map(len, items))
    return np.stack([np.pad(x, (0, width - len(x)), constant_values=np.nan) for x in items])


def written(tokens: list[int], decode: Decode) -> Arrays:
    """Return the outputs of one sample, for which the model generated these tokens."""
    return {TOKENS: as_rows([tokens]), TEXT: as_rows([decode(tokens).encode()])}


def unpadded(row: np.ndarray) -> list[int]:
    return [*map(int, row[~np.isnan(row)])]


def texts_in(outputs: Arrays) -> Iterator[str]:
    return (bytes(unpadded(row)).decode() for row in outputs[TEXT])


def without_logits(batches: Iterable[Batch]) -> list[Batch]:
    """Drop the logits to save memory."""
    return [
        Batch({k: x for k, x in batch.arrays.items() if k != "logits"}, batch.labels)
        for batch in batches
    ]


def choices_in(batches: Iterable[Batch]) -> np.ndarray:
    return np.concatenate([batch.arrays[CHOICES].ravel() for batch in batches])


class GenerativeTask(TextWriter, Task):
    generates = True
    kept_beside = CHOICES, LOG_CHANCES, TEXT
    role: Role = "token_scores"
    predicts_class = False

    def outputs(self, result: Any) -> dict[str, Any]:
        """Name the encoder's output. A decoder is exported in a way of its own."""
        return {"last_hidden_state": result[0]}
