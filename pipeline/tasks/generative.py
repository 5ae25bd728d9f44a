"""What the tasks of generating models share: the outputs that evaluation gives them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pipeline.tasks.base import Task
from pipeline_runtime.batching import Batch
from pipeline_runtime.predictors.writing import TextWriter
from pipeline_runtime.signature import Role, RunnerName

# These three have a row for each sample, filled up with NaN.
CHOICES = "choices"
"""The likeliest token at each position, where both models were given the same tokens before it."""
LOG_CHANCES = "log_chances"
"""The log probability of each token of a given text but the first."""
TOKENS = "tokens"
"""The tokens that the model generates by itself."""
TEXT = "text"
"""Their text, as one string for each sample."""


def as_rows(rows: Iterable[Any]) -> np.ndarray:
    items = [np.array([*row], np.float32) for row in rows]
    width = max(map(len, items))
    return np.stack([np.pad(x, (0, width - len(x)), constant_values=np.nan) for x in items])


def without_logits(batches: Iterable[Batch]) -> list[Batch]:
    """Drop the logits to save memory."""
    return [
        Batch({k: x for k, x in batch.arrays.items() if k != "logits"}, batch.labels)
        for batch in batches
    ]


def texts_in(batches: Iterable[Batch]) -> Iterator[tuple[str, Any]]:
    """Yield the text that was written for each sample, with the sample's label."""
    return (x for b in batches for x in zip(b.arrays[TEXT].tolist(), b.labels, strict=True))


def choices_in(batches: Iterable[Batch]) -> np.ndarray:
    return np.concatenate([batch.arrays[CHOICES].ravel() for batch in batches])


class GenerativeTask(TextWriter, Task):
    runner: RunnerName = "autoregressive"
    keeps_token_logits = True
    kept_beside = CHOICES, LOG_CHANCES, TEXT
    role: Role = "token_scores"
    predicts_class = False

    def outputs(self, result: Any) -> dict[str, Any]:
        """Return the encoder's output by name. A decoder is exported in a way of its own."""
        return {"last_hidden_state": result[0]}
