"""Which detections two models share, whichever of their queries gave them.

A detection counts if either model is sure of it. The other has it too if it gives that class a
fair score on an overlapping box; the gap between the two scores keeps near ties from counting.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from pipeline.evaluate.output_error import Rows

_SURE, _FAIR, _OVERLAP = 0.7, 0.5, 0.5


@dataclass(frozen=True)
class Matches:
    kept: int = 0
    lost: int = 0
    new: int = 0


def match_detections(batches: Iterable[tuple[Rows, Rows]]) -> Matches:
    """Takes each batch's scores and boxes. A box is its centre and size, as DETR gives it."""
    kept = lost = new = 0
    for scores, boxes in batches:
        for index in range(len(scores.real)):
            logits = [x[index].reshape(-1, x.shape[-1]) for x in (scores.expected, scores.actual)]
            # With a softmax, most queries say that there is no object, in the last class.
            has_background = np.mean(logits[0].argmax(axis=1) == logits[0].shape[1] - 1) > 0.2
            old, now = (softmax(x, axis=1)[:, :-1] if has_background else expit(x) for x in logits)
            near = _overlaps(*(x[index].reshape(-1, 4) for x in (boxes.expected, boxes.actual)))
            found, known = _are_in(old, now, near), _are_in(now, old, near.T)
            kept, lost, new = kept + found.sum(), lost + (~found).sum(), new + (~known).sum()
    return Matches(int(kept), int(lost), int(new))


def _are_in(scores: np.ndarray, others: np.ndarray, near: np.ndarray) -> np.ndarray:
    """For each sure detection."""
    queries, classes = np.nonzero(scores > _SURE)
    return (near[queries] & (others[:, classes].T > _FAIR)).any(axis=1)


def _overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each pair, whether the intersection is over half of the union."""
    a, b = first[:, np.newaxis], second[np.newaxis]
    low = np.maximum(a[..., :2] - a[..., 2:] / 2, b[..., :2] - b[..., 2:] / 2)
    high = np.minimum(a[..., :2] + a[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2)
    shared = (high - low).clip(0).prod(axis=-1)
    return shared > _OVERLAP * (a[..., 2:].prod(axis=-1) + b[..., 2:].prod(axis=-1) - shared)
