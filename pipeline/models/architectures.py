"""Which task a model is for, and which transformers class loads it."""

from collections.abc import Sequence

from pipeline.core.batching import jagged_pairs
from pipeline.core.signature import TaskName, TensorSpec

HEADS: dict[TaskName, str] = {
    "image-classification": "ForImageClassification",
    "text-classification": "ForSequenceClassification",
    "token-classification": "ForTokenClassification",
    "question-answering": "ForQuestionAnswering",
    "fill-mask": "ForMaskedLM",
    "embeddings": "",
}


def task_of_class(name: str) -> TaskName | None:
    for task, head in HEADS.items():
        if head and head in name:
            return task
    return "embeddings" if name.endswith("Model") and "Head" not in name else None


def infer_task(inputs: Sequence[TensorSpec], width: int | None, class_name: str) -> TaskName:
    """``width`` is the last axis of the first output, if that has two."""
    names = [spec.name for spec in inputs]
    if "input_ids" in names:
        return task_of_class(class_name) or ("text-classification" if width else "tensors")
    if jagged_pairs(names):
        return "click-prediction" if width == 1 else "tensors"
    is_image = len(inputs) == 1 and len(inputs[0].shape) == 4
    return "image-classification" if is_image else "tensors"
