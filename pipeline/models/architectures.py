"""Which task a model is for."""

from collections.abc import Sequence
from typing import Any

from pipeline.core.signature import DEFAULT_TASK, OutputKind, Signature, TensorSpec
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


def output_kind(shape: Sequence[Any], is_float: bool, problem_type: str | None) -> OutputKind:
    """``shape`` is that of one sample's first output, and ``problem_type`` the config's."""
    if tuple(shape) in ((), (1,)):
        return "number" if is_float else "label"
    kinds: dict[Any, OutputKind] = {
        "regression": "number",
        "multi_label_classification": "multi_label",
    }
    return kinds.get(problem_type, "other")


def with_exact_task(model: Signature) -> Signature:
    """transformers has one class for classifiers, regressors and multi-label heads."""
    if not TASKS[model.task].is_classifier:
        return model
    fitting = (name for name, task in TASKS.items() if task.fits_output(model.first_output))
    return model.model_copy(update={"task": next(fitting, model.task)})
