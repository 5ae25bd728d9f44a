"""Rows that already hold the model's inputs."""

from collections.abc import Mapping
from typing import Any

from pipeline.core.batching import MASK, Arrays, zero_padding
from pipeline.core.signature import DEFAULT_TASK, Signature
from pipeline.data.store import Batch
from pipeline.hooks.registry import Registry
from pipeline.tasks.base import Task


def real_tokens(outputs: Arrays, batch: Batch) -> Arrays:
    """Zeros at the padded positions of every output that has a row for each token."""
    mask = batch.arrays.get(MASK)
    return {
        name: zero_padding(output, mask)
        if mask is not None and output.shape[:-1] == mask.shape
        else output
        for name, output in outputs.items()
    }


@Registry.register_task(DEFAULT_TASK)
class Tensors(Task):
    role = "unknown"
    can_be_cut = True

    def label_in(self, row: Mapping[str, Any], model: Signature) -> Any:
        return row.get("label")

    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        return real_tokens(outputs, batch)
