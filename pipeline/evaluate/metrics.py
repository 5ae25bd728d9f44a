"""Accuracy of two models on the same samples, and the closeness of the second to the first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax

from pipeline.data.store import Store
from pipeline.errors import PipelineError
from pipeline.evaluate.intervals import Estimate, bootstrap, mean, paired_drop, rate
from pipeline.registry import Hook
from pipeline.signature import Arrays

Metrics = dict[str, Estimate]

_NO_CLASS = -1
_NO_NOISE_DB = 150.0
# Stands in for the divergence of a sample whose output is not finite.
_LOST_SAMPLE_KL = 100.0


@dataclass(frozen=True)
class Comparison:
    reference: Metrics
    final: Metrics
    drop: Estimate | None
    """In top-1; ``None`` without labels."""
    broken_samples: int
    """Samples whose final output is NaN or infinite where the reference's is not."""


@dataclass(frozen=True)
class _Predictions:
    classes: np.ndarray
    best_five: np.ndarray | None


def compare(
    reference: Store,
    final: Store,
    labels: Sequence[int | None],
    post_process: Hook | None,
    custom: Sequence[Hook],
) -> Comparison:
    before, after = (_predict(outputs, post_process) for outputs in (reference, final))
    closeness, broken = _closeness(reference, final)
    if before is None or after is None:
        return Comparison({}, closeness, None, broken)
    closeness = {"agreement": rate(before.classes == after.classes), **closeness}
    known = np.array([label is not None for label in labels])
    if not known.any():
        return Comparison({}, closeness, None, broken)
    truth = np.array([label for label in labels if label is not None])

    def accuracy(predictions: _Predictions) -> Metrics:
        classes = predictions.classes[known]
        metrics = {"top1": rate(classes == truth)}
        if predictions.best_five is not None:
            metrics["top5"] = rate((predictions.best_five[known] == truth[:, None]).any(axis=1))
        return metrics | {hook.name: _custom(hook, classes, truth) for hook in custom}

    drop = paired_drop(before.classes[known] == truth, after.classes[known] == truth)
    return Comparison(accuracy(before), accuracy(after) | closeness, drop, broken)


def _first(outputs: Arrays) -> np.ndarray:
    return next(iter(outputs.values()))


def _are_scores(output: np.ndarray) -> bool:
    return output.ndim == 2 and output.shape[1] > 1


def _predict(outputs: Store, post_process: Hook | None) -> _Predictions | None:
    classes, best_five = [], []
    for batch in outputs:
        scores = _first(batch.arrays)
        result = _post_process(post_process, batch.arrays) if post_process else scores
        if _are_scores(result):
            scores = result
            result = np.where(np.isnan(scores).any(axis=1), _NO_CLASS, scores.argmax(axis=1))
        elif not post_process:
            return None
        classes.append(result)
        # Scores say nothing about the runners-up of a hook that picks classes its own way.
        ranked = _are_scores(scores) and ((result == scores.argmax(1)) | (result < 0)).all()
        if ranked and scores.shape[1] > 5:
            five = np.argsort(-scores, axis=1, kind="stable")[:, :5]
            best_five.append(np.where(result[:, None] < 0, _NO_CLASS, five))
    complete = len(best_five) == len(classes)
    return _Predictions(np.concatenate(classes), np.concatenate(best_five) if complete else None)


def _post_process(hook: Hook, outputs: Arrays) -> np.ndarray:
    size = len(_first(outputs))
    with hook.blamed():
        result = np.asarray(hook(outputs if len(outputs) > 1 else _first(outputs)))
    if result.dtype.kind in "biuf" and result.shape[:1] == (size,):
        if _are_scores(result):
            return result
        if result.size == size and not (result % 1).any():
            return result.reshape(size).astype(np.int64)
    raise PipelineError(
        f"hook {hook.name!r} must return a class index or a row of scores for each of the "
        f"{size} samples, but returned {result.dtype} of shape {list(result.shape)}"
    )


def _custom(hook: Hook, classes: np.ndarray, truth: np.ndarray) -> Estimate:
    with hook.blamed():
        estimate = bootstrap(lambda chosen: float(hook(classes[chosen], truth[chosen])), len(truth))
    if not np.isfinite([estimate.value, estimate.low, estimate.high]).all():
        raise PipelineError(f"hook {hook.name!r} must return a finite number")
    return estimate


def _closeness(reference: Store, final: Store) -> tuple[Metrics, int]:
    sums: list[Any] = []
    divergences = []
    for expected, actual in zip(reference, final, strict=True):
        before, after = (_first(b.arrays).astype(np.float64) for b in (expected, actual))
        usable = np.isfinite(before)
        broken = (usable & ~np.isfinite(after)).reshape(len(before), -1).any(axis=1)
        before, after = (np.where(usable & np.isfinite(x), x, 0) for x in (before, after))
        squares = (np.square(x).reshape(len(x), -1).sum(axis=1) for x in (before, after - before))
        sums.append(np.stack([*squares, broken]))
        if _are_scores(before):
            divergences.append(np.where(broken, _LOST_SAMPLE_KL, _divergence(before, after)))
    signal, noise, broken = np.concatenate(sums, axis=1)

    def decibels(chosen: np.ndarray) -> float:
        ratio = (noise[chosen].sum() + 1e-300) / (signal[chosen].sum() + 1e-150)
        return min(-10 * np.log10(ratio), _NO_NOISE_DB)

    metrics = {"kl": mean(np.concatenate(divergences))} if divergences else {}
    return {**metrics, "snr_db": bootstrap(decibels, len(signal))}, int(broken.sum())


def _divergence(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """KL(before ‖ after) for each row of logits, or of probabilities."""
    if (before >= 0).all() and np.allclose(before.sum(axis=1), 1, atol=1e-4):
        before, after = (np.log(np.maximum(rows, 1e-30)) for rows in (before, after))
    log_p, log_q = log_softmax(before, axis=1), log_softmax(after, axis=1)
    return np.maximum((np.exp(log_p) * (log_p - log_q)).sum(axis=1), 0)
