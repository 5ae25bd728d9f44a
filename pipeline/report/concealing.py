"""Keeping the samples' own words out of what is committed or posted.

Transcripts, translations, answers and hidden tokens become check numbers, which can still be
compared with another run's. Only the gallery shows the words, and takes them from the previews.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from pipeline.evaluate.samples import Results, StoredSamples
from pipeline.report.model import Comparison, Differences, Flip, Report
from pipeline.tasks import TASKS
from pipeline.tasks.base import Task

Result = TypeVar("Result", Report, Comparison)
_NOT_KEPT = "(not kept)"


class Words(BaseModel, frozen=True):
    """One sample's label and both models' predictions, as the gallery shows them."""

    label: str | None
    reference: str
    final: str


def concealed(result: Result) -> Result:
    """Return a report or a comparison without any sample's words."""
    if result.task not in TASKS or not (task := TASKS[result.task]).predicts_words:
        return result
    update: dict[str, Any] = {"differences": with_words(result.differences, task, {}, {})}
    if isinstance(result, Report):
        update["samples"] = result.samples and concealed_samples(result.samples, task)
        update["baseline"] = result.baseline and concealed(result.baseline)
        update["other_providers"] = {k: concealed(x) for k, x in result.other_providers.items()}
    return result.model_copy(update=update)


def concealed_samples(samples: StoredSamples, task: Task) -> StoredSamples:
    if samples.is_concealed:
        return samples

    def column(values: list[Any]) -> list[Any]:
        return [None if value is None else task.concealed(value) for value in values]

    def results(side: Results) -> Results:
        return side.model_copy(update={"predictions": column(side.predictions)})

    update = {"reference": results(samples.reference), "final": results(samples.final)}
    return samples.model_copy(
        update={"labels": column(samples.labels), "class_names": {}, "is_concealed": True} | update
    )


def words_in(samples: StoredSamples | None, task: Task) -> dict[str, Words]:
    """Return each sample's words under its key, unless they are concealed."""
    if not samples or samples.is_concealed or not task.predicts_words:
        return {}

    def shown(value: Any) -> str:
        return task.show(value, samples.class_names)

    columns = samples.labels, samples.reference.predictions, samples.final.predictions
    return {
        key: Words(
            label=None if label is None else shown(label), reference=shown(old), final=shown(new)
        )
        for key, label, old, new in zip(samples.keys, *columns, strict=True)
    }


def with_words(
    differences: Differences | None,
    task: Task,
    old: Mapping[str, Words] | None,
    new: Mapping[str, Words],
) -> Differences | None:
    """Fill the gallery with the words that are known. Without an ``old`` run, fp32's come first."""
    if differences is None or not task.predicts_words:
        return differences

    def filled(flip: Flip) -> Flip:
        was, now = (new if old is None else old).get(flip.key), new.get(flip.key)
        before = was and (was.reference if old is None else was.final)
        labels = dict.fromkeys(side.label for side in (was, now) if side and side.label)
        texts = {
            "label": " → ".join(labels) or None,
            "before": _NOT_KEPT if before is None else before,
            "after": now.final if now else _NOT_KEPT,
            "words": task.aligned(before, now.final) if before and now else [],
        }
        return flip.model_copy(update=texts)

    # The classes of such a task are words too.
    flips = [*map(filled, differences.flips)]
    return differences.model_copy(update={"flips": flips, "classes": []})
