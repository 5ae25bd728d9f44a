"""Recovering one hidden token in each text. The label is ``{"position": ..., "token": ...}``."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pipeline.core.batching import Arrays
from pipeline.core.signature import Signature
from pipeline.data.preprocessing.hook_results import LabelRule
from pipeline.data.store import Batch
from pipeline.tasks.classes import score_classes
from pipeline.tasks.columns import as_text, text_columns, tokenize
from pipeline.tasks.task import Scores, Setting, Task, first, has_fields


def pre_process(rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
    column = text_columns(rows, setting)[0]
    for row in rows:
        text = as_text(row[column])
        encoding = tokenize(tokenizer, setting, text, return_special_tokens_mask=True)
        words = np.flatnonzero(np.array(encoding["special_tokens_mask"]) == 0)
        if not len(words):
            continue
        # Chosen by the text, so that a text in both splits is still seen to be the same.
        position = int(words[zlib.crc32(text.encode()) % len(words)])
        label = {"position": position, "token": encoding["input_ids"][position]}
        encoding["input_ids"][position] = tokenizer.mask_token_id
        yield encoding, label


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    length = first(sample).shape[-1]
    return has_fields(label, position=int, token=int) and -length <= label["position"] < length


def keep(outputs: Arrays, batch: Batch) -> Arrays:
    """One position's logits. All of them would take gigabytes."""
    positions = [label["position"] if label else 0 for label in batch.labels]
    return {"logits": first(outputs)[np.arange(len(positions)), positions]}


def score(batches: Iterable[Batch], model: Signature) -> Scores:
    tokens = (Batch(b.arrays, [label and label["token"] for label in b.labels]) for b in batches)
    return score_classes(tokens, model, "accuracy")


TASK = Task(
    "accuracy",
    pre_process,
    score,
    keep,
    LabelRule('{"position": index of a token, "token": id}', _is_label),
    outputs=("a row of scores for each token", 2),
)
