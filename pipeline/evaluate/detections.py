"""Which detections two models share, whichever of their queries gave them.

A detection counts if either model is sure of it. The other has it too if it gives that class a
fair score on an overlapping box; the gap between the two scores keeps near ties from counting.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from pipeline.evaluate.output_error import Rows

_SURE, _FAIR, _OVERLAP = 0.7, 0.5, 0.65


@dataclass(frozen=True)
class Matches:
    kept: int = 0
    lost: int = 0
    new: int = 0


def match_detections(batches: Iterable[tuple[Rows, Rows]]) -> Matches | None:
    """Takes each batch's scores and boxes. ``None`` if they are offsets, and not boxes yet."""
    kept = lost = new = 0
    for scores, boxes in batches:
        for index in range(len(scores.real)):
            logits = [x[index].reshape(-1, x.shape[-1]) for x in (scores.expected, scores.actual)]
            # With a softmax, most queries say that there is no object, in the last class.
            has_background = np.mean(logits[0].argmax(axis=1) == logits[0].shape[1] - 1) > 0.2
            old, now = (softmax(x, axis=1)[:, :-1] if has_background else expit(x) for x in logits)
            both = [x[index].reshape(-1, 4) for x in (boxes.expected, boxes.actual)]
            if (both[0][:, 2:] < 0).any():
                return None
            # Of many centres and sizes, as DETR gives them, some size is less than its centre.
            are_corners = (both[0][:, 2:] >= both[0][:, :2]).all()
            near = _overlaps(*(x if are_corners else _corners(x) for x in both))
            found, known = _are_in(old, now, near), _are_in(now, old, near.T)
            kept, lost, new = kept + found.sum(), lost + (~found).sum(), new + (~known).sum()
    return Matches(int(kept), int(lost), int(new))


def _are_in(scores: np.ndarray, others: np.ndarray, near: np.ndarray) -> np.ndarray:
    """For each sure detection."""
    queries, classes = np.nonzero(scores > _SURE)
    return (near[queries] & (others[:, classes].T > _FAIR)).any(axis=1)


def _corners(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def _overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each pair, whether the intersection is enough of the union."""
    a, b = first[:, np.newaxis], second[np.newaxis]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared, areas = (
        sides.clip(0).prod(axis=-1),
        [(x[..., 2:] - x[..., :2]).prod(axis=-1) for x in (a, b)],
    )
    return (shared > _OVERLAP * (sum(areas) - shared)) | (a == b).all(axis=-1)
