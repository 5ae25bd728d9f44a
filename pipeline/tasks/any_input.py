"""What the tasks share that differ from a classifier only in their output and their labels."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pipeline.tasks import TASKS
from pipeline.tasks.base import Task
from pipeline_runtime.batching import Batch, first
from pipeline_runtime.predictors.numbers import RowPredictor
from pipeline_runtime.signature import DEFAULT_TASK, Signature


class AnyInputTask(RowPredictor, Task):
    takes_any_input = True
    predicts_class = False
    can_be_cut = True

    def input_task(self, model: Signature) -> Task:
        return input_task_of(model)

    def hub_tag(self, model: Signature | None, hints: str) -> str | None:
        return (self.input_task(model) if model else self).hub_task

    def label_in(self, row: Mapping[str, Any], model: Signature) -> Any:
        return row.get("label")


def input_task_of(model: Signature) -> Task:
    """Return the task of a classifier that has this model's inputs."""
    classifiers = (task for task in TASKS.values() if task.is_classifier)
    # Any width will do: the inputs decide.
    return next((t for t in classifiers if t.fits_graph(model.inputs, 2)), TASKS[DEFAULT_TASK])


def outputs_and_labels(batches: Iterable[Batch]) -> tuple[np.ndarray, list[Any]]:
    both = [(first(batch.arrays), batch.labels) for batch in batches]
    outputs = np.concatenate([output for output, _ in both], dtype=np.float64)
    return outputs, [label for _, labels in both for label in labels]
