"""Which task a model is for."""

from collections.abc import Sequence

from pipeline.core.signature import DEFAULT_TASK, TensorSpec
from pipeline.tasks import TASKS


def task_of_class(name: str) -> str | None:
    """A task whose head is in the name goes before one that has none."""
    fitting = (task for task in TASKS.values() if task.fits_class(name))
    return next((task.name for task in sorted(fitting, key=lambda task: not task.head)), None)


def infer_task(inputs: Sequence[TensorSpec], width: int | None, class_name: str) -> str:
    """``width`` is the last axis of the first output, if that has two."""
    if any(spec.name == "input_ids" for spec in inputs) and (found := task_of_class(class_name)):
        return found
    fitting = (name for name, task in TASKS.items() if task.fits_graph(inputs, width))
    return next(fitting, DEFAULT_TASK)
