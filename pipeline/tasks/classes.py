"""Scoring for every task that predicts one class for each sample."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pipeline.tasks.scores import ONE_CLASS, Case, Scores, Statistic
from pipeline_runtime.batching import PREDICTION, Batch, first
from pipeline_runtime.predictors.results import are_scores
from pipeline_runtime.signature import Signature

_NO_CLASS = -1
_FEWEST_PAIRS = 20


class _Cases(Sequence[Case]):
    """Cases made on demand, since an object for each sample would outweigh its two numbers."""

    def __init__(self, predictions: np.ndarray, labels: np.ndarray) -> None:
        self._predictions, self._labels = predictions, labels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: Any) -> Any:
        said, meant = self._predictions.item(index), self._labels.item(index)
        return Case((index,), said, None if meant == _NO_CLASS else meant)


def score_classes(batches: Iterable[Batch], model: Signature, name: str) -> Scores:
    """Score the predicted classes. ``name`` is what the share of right answers is called."""
    predicted, best_five, labels = [], [], []
    for batch in batches:
        scores = first(batch.arrays)
        classes = batch.arrays.get(PREDICTION, scores)
        if are_scores(classes):
            scores = classes
            classes = np.where(np.isnan(scores).any(axis=1), _NO_CLASS, scores.argmax(axis=1))
        elif PREDICTION not in batch.arrays and model.first_output != "label":
            return Scores()
        classes = classes.reshape(-1).astype(np.int64)
        predicted.append(classes)
        labels += [_NO_CLASS if label is None else label for label in batch.labels]
        # Scores say nothing about the runners-up of a hook that picks classes its own way.
        ranked = are_scores(scores) and ((classes == scores.argmax(1)) | (classes < 0)).all()
        if ranked and scores.shape[1] > 5:
            five = np.argpartition(-scores.astype(np.float64), 5, axis=1)[:, :5]
            best_five.append(np.where(classes[:, None] < 0, _NO_CLASS, five))
    predictions, every_label = np.concatenate(predicted), np.array(labels)
    cases, known = _Cases(predictions, every_label), every_label != _NO_CLASS
    if not known.any():
        return Scores(predictions, cases=cases)
    truth = every_label[known]
    statistics = {name: Statistic.rate(predictions[known] == truth)}
    if len(best_five) == len(predicted):
        among_five = (np.concatenate(best_five)[known] == truth[:, None]).any(axis=1)
        statistics["top5"] = Statistic.rate(among_five)
    commonest = np.unique(truth, return_counts=True)[1].max() / len(truth)
    doubt = ONE_CLASS if commonest == 1 else None
    return Scores(predictions, statistics, (predictions[known], truth), cases, commonest, doubt)


def are_classes(rows: np.ndarray) -> bool:
    """Tell whether each row of labels is one class, in one-hot or smoothed form."""
    return bool((rows >= 0).all() and np.allclose(rows.sum(axis=1), 1, atol=1e-3))


def look_shuffled(predicted: np.ndarray, truth: np.ndarray, best_accuracy: float) -> bool:
    """Tell whether samples of one label share a prediction far more often than they are right."""

    def pairs(items: Iterable[Any]) -> int:
        return sum(count * (count - 1) // 2 for count in Counter(items).values())

    said, meant = predicted.tolist(), truth.tolist()
    if pairs(meant) < _FEWEST_PAIRS:
        return False
    consistency = pairs(zip(said, meant, strict=True)) / pairs(meant)
    by_chance = pairs(said) / pairs([0] * len(said))
    return consistency > max(by_chance + 0.2, 1.5 * best_accuracy)
