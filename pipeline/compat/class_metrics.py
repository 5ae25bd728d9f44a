"""Olive's accuracy sub-types other than accuracy itself, as metric hooks."""

from functools import partial

import numpy as np
from scipy.special import softmax

from pipeline.hooks.hook import Function
from pipeline.tasks.ranking import area_under_curve
from pipeline_runtime.errors import PipelineError


def _share(
    weights: tuple[float, float], predictions: np.ndarray, labels: np.ndarray, average: str
) -> float:
    """Divide the right answers by a weighted sum of each class's predictions and labels."""
    count = int(max(predictions.max(), labels.max(), 1)) + 1
    if average == "binary" and count > 2:
        raise PipelineError("metrics: there are more than two classes; set task to multiclass")
    said, meant, right = (
        np.bincount(classes[classes >= 0], minlength=count)
        for classes in (predictions, labels, labels[predictions == labels])
    )
    totals = weights[0] * said + weights[1] * meant
    if average == "micro":
        return float(right.sum() / max(totals.sum(), 1))
    shares = right / np.where(totals > 0, totals, 1)
    if average == "binary":
        return float(shares[1])
    return float(np.average(shares, weights=meant if average == "weighted" else said + meant > 0))


def auroc(predictions: np.ndarray, labels: np.ndarray, scores: np.ndarray, average: str) -> float:
    rows = scores.reshape(len(labels), -1).astype(np.float64)
    chances = softmax(rows, axis=1) if rows.shape[1] > 1 else rows
    if chances.shape[1] <= 2:
        return area_under_curve(np.c_[chances[:, -1], labels == 1])
    classes, counts = np.unique(labels, return_counts=True)
    areas = [area_under_curve(np.c_[chances[:, index], labels == index]) for index in classes]
    return float(np.average(areas, weights=counts if average == "weighted" else None))


METRICS: dict[str, Function] = {
    "precision": partial(_share, (1, 0)),
    "recall": partial(_share, (0, 1)),
    "f1_score": partial(_share, (0.5, 0.5)),
    "auroc": auroc,
}
