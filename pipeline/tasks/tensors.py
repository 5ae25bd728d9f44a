"""Rows that already hold the model's inputs."""

from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.core.batching import MASK, Arrays, zero_padding
from pipeline.data.store import Batch
from pipeline.tasks.classes import score_classes
from pipeline.tasks.task import Setting, Task


def pre_process(rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
    per_token = setting.model.task == "token-classification"
    for row in rows:
        if not isinstance(row, Mapping):
            yield row
        elif setting.model.class_count or setting.model.task == "tensors":
            yield row, row.get("labels" if per_token and "labels" in row else "label")
        else:
            yield row, None


def real_tokens(outputs: Arrays, batch: Batch) -> Arrays:
    """Zeros at the padded positions of every output that has a row for each token."""
    mask = batch.arrays.get(MASK)
    return {
        name: zero_padding(output, mask)
        if mask is not None and output.shape[:-1] == mask.shape
        else output
        for name, output in outputs.items()
    }


TASK = Task("top1", pre_process, score_classes, real_tokens)
