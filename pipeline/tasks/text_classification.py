"""A class for a text or a pair of texts."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.core.signature import Signature
from pipeline.data.store import Batch
from pipeline.tasks.classes import score_classes
from pipeline.tasks.columns import as_text, text_columns, tokenize
from pipeline.tasks.task import Scores, Setting, Statistic, Task


def pre_process(rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
    columns = text_columns(rows, setting)
    for row in rows:
        yield tokenize(tokenizer, setting, *(as_text(row[name]) for name in columns)), row["label"]


def score(batches: Iterable[Batch], model: Signature) -> Scores:
    scores = score_classes(batches, model, "accuracy")
    if scores.labelled is None:
        return scores
    predicted, truth = scores.labelled
    classes, numbered = np.unique([predicted, truth], return_inverse=True)
    said, meant = numbered.reshape(2, -1)
    # Of class 1 when there are two classes; otherwise the mean over those that occur.
    counted = (classes == 1) | (model.class_count != 2)

    def f1(chosen: np.ndarray) -> float:
        a, b = said[chosen], meant[chosen]
        totals, right = (np.bincount(x, minlength=len(classes)) for x in (np.r_[a, b], a[a == b]))
        occur = counted & (totals > 0)
        return float(np.mean(2 * right[occur] / totals[occur])) if occur.any() else 0.0

    return replace(scores, measures={**scores.measures, "f1": Statistic(f1, np.arange(len(truth)))})


TASK = Task("accuracy", pre_process, score)
