"""Correcting a model that was taken for a classifier, which is what its class or inputs suggest."""

from pipeline.tasks import TASKS
from pipeline_runtime.signature import Signature


def with_exact_task(model: Signature, is_post_processed: bool = False) -> Signature:
    """Tell classifiers from regressors and multi-label heads, which share a transformers class."""
    guess = TASKS[model.task]
    if is_post_processed and guess.class_labels and model.class_count == 1:
        # One logit, which the hook turns into one of two classes.
        return model.model_copy(update={"class_count": 2, "class_names": None})
    if is_post_processed or not guess.is_classifier:
        return model
    task = next((x for x in TASKS.values() if x.fits_output(model.first_output)), None)
    return task.complete(model.model_copy(update={"task": task.name})) if task else model


def was_mistaken(old: str, new: str) -> bool:
    """Tell whether an older release took models of the task ``new`` for the task ``old``."""
    if not ({old, new} <= TASKS.keys() and TASKS[old].is_classifier):
        return False
    task = TASKS[new]
    is_audio = task.modality.input_role == "audio"
    is_spatial = task.fits_output("detections") or task.role == "pixel_scores"
    return task.takes_any_input or is_spatial or is_audio
