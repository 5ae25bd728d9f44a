"""A class for a text or a pair of texts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from pipeline.hooks.registry import Registry
from pipeline.modalities.text import Texts
from pipeline.tasks.base import Task
from pipeline.tasks.metrics import ACCURACY, F1, TOP5
from pipeline.tasks.scores import Scores, Statistic
from pipeline_runtime.batching import Batch
from pipeline_runtime.signature import Signature, TensorSpec


@Registry.register_task("text-classification")
class TextClassification(Task):
    modality = Texts()
    metrics = (ACCURACY, TOP5, F1)
    hub_task = "text-classification"
    has_named_classes = True
    optimum = "ORTModelForSequenceClassification", "logits"
    can_be_cut = True

    def fits_graph(self, inputs: Sequence[TensorSpec], width: int | None) -> bool:
        return bool(width) and any(spec.name == "input_ids" for spec in inputs)

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        scores = super().score(batches, model)
        if scores.labelled is None:
            return scores
        predicted, truth = scores.labelled
        classes, numbered = np.unique([predicted, truth], return_inverse=True)
        said, meant = numbered.reshape(2, -1)
        # Of class 1 when there are two classes; otherwise the mean over those that occur.
        counted = (classes == 1) | (model.class_count != 2)

        def f1(chosen: np.ndarray) -> float:
            a, b = said[chosen], meant[chosen]
            totals, right = (
                np.bincount(x, minlength=len(classes)) for x in (np.r_[a, b], a[a == b])
            )
            occur = counted & (totals > 0)
            return float(np.mean(2 * right[occur] / totals[occur])) if occur.any() else 0.0

        return replace(
            scores, statistics={**scores.statistics, "f1": Statistic(f1, np.arange(len(truth)))}
        )
