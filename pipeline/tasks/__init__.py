"""One module a task."""

from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.core.signature import TaskName
from pipeline.hooks.hook import Hook
from pipeline.tasks import (
    click_prediction,
    embeddings,
    fill_mask,
    image_classification,
    question_answering,
    tensors,
    text_classification,
    token_classification,
)
from pipeline.tasks.task import Setting, Task

TASKS: dict[TaskName, Task] = {
    "image-classification": image_classification.TASK,
    "text-classification": text_classification.TASK,
    "token-classification": token_classification.TASK,
    "question-answering": question_answering.TASK,
    "embeddings": embeddings.TASK,
    "fill-mask": fill_mask.TASK,
    "click-prediction": click_prediction.TASK,
    "tensors": tensors.TASK,
}


def default_pre_process(setting: Setting) -> Hook:
    name = setting.model.task

    def pre_process(rows: Any, processor: Any) -> Iterator[Any]:
        row = rows[0]
        holds_inputs = isinstance(row, Mapping) and setting.model.names[0] in row
        task = TASKS["tensors" if holds_inputs and name != "image-classification" else name]
        return task.pre_process(rows, processor, setting)

    return Hook("data.source", pre_process, fingerprint=name)
