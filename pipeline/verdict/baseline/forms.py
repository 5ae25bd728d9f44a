"""Bringing two reports' samples into one form, in which they can be compared."""

from pipeline.evaluate.samples import Results, StoredSamples
from pipeline.report.concealing import concealed_samples
from pipeline.tasks.base import Task


def in_one_form(
    old: StoredSamples, new: StoredSamples, task: Task
) -> tuple[StoredSamples, StoredSamples]:
    """Reduce both runs to what the one that kept less has."""
    if old.is_concealed or new.is_concealed:
        return concealed_samples(old, task), concealed_samples(new, task)
    if not (old.has_hidden_detections and new.has_hidden_detections):
        return _as_first_stored(old, task), _as_first_stored(new, task)
    return old, new


def _as_first_stored(samples: StoredSamples, task: Task) -> StoredSamples:
    def results(side: Results) -> Results:
        return side.model_copy(
            update={"predictions": [*map(task.as_first_stored, side.predictions)]}
        )

    update = {"reference": results(samples.reference), "final": results(samples.final)}
    return samples.model_copy(update=update)
