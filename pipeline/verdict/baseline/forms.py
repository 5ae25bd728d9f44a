"""Bringing two reports' samples into one form, in which they can be compared."""

from typing import Any

from pipeline.evaluate.samples import Results, StoredSamples
from pipeline.report.concealing import concealed_samples
from pipeline.tasks.base import Task
from pipeline_runtime.predictors.heads import SHOWN, WAVERING


def in_one_form(
    old: StoredSamples, new: StoredSamples, task: Task
) -> tuple[StoredSamples, StoredSamples]:
    """Reduce both runs to what the one that kept less has."""
    if old.is_concealed or new.is_concealed:
        return concealed_samples(old, task), concealed_samples(new, task)
    if task.predicts_boxes and not (old.has_hidden_detections and new.has_hidden_detections):
        return _over_one_half(old), _over_one_half(new)
    return old, new


def _over_one_half(samples: StoredSamples) -> StoredSamples:
    """Keep the detections over 0.5, and hide those whose partner may lie under that."""

    def image(found: Any) -> Any:
        hidden = {"is_hidden": True}
        kept = (x for x in found or () if x["score"] > SHOWN)
        return found and [x if x["score"] > SHOWN + WAVERING else x | hidden for x in kept]

    def results(side: Results) -> Results:
        return side.model_copy(update={"predictions": [*map(image, side.predictions)]})

    update = {"reference": results(samples.reference), "final": results(samples.final)}
    return samples.model_copy(update=update)
