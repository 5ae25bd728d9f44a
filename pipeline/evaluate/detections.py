"""Judging a detector's outputs by the detections that they make, and not number by number."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy.special import logit

from pipeline.evaluate.intervals import Estimate, bootstrap
from pipeline.evaluate.stored_outputs import StoredOutput
from pipeline.tasks.matching import Matched, match
from pipeline_runtime.predictors.detection import Detection, is_shown, named
from pipeline_runtime.predictors.heads import SHOWN, SURE, Queries, overlaps

_SUREST = 0.9
SKEW, SIGMAS = 0.25, 3.5
_SATURATED = 0.999


class Detections(BaseModel, frozen=True):
    """The detections that fp32 or the final model shows."""

    kept: int
    lost: int
    new: int
    surest: int
    """How many detections fp32 scores over 0.9."""
    surest_lost: int

    @classmethod
    def of(cls, images: Sequence[Matched]) -> "Detections":
        kept = [old["score"] for image in images for old, _ in image.kept]
        lost = [old["score"] for image in images for old in image.lost]
        return cls(
            kept=len(kept),
            lost=len(lost),
            new=sum(len(image.new) for image in images),
            surest=sum(score > _SUREST for score in kept + lost),
            surest_lost=sum(score > _SUREST for score in lost),
        )

    def __str__(self) -> str:
        return (
            f"{self.lost} of {self.kept + self.lost} detections were lost, and {self.new} are new; "
            f"of those scored over {_SUREST}, {self.surest_lost} of {self.surest} were lost"
        )


class DetectionErrors(BaseModel, frozen=True):
    """How far the final model's detections are from fp32's. Each is a share."""

    count: Estimate
    """The change in how many are shown."""
    score: Estimate
    """The mean change in a kept detection's score."""
    overlap: Estimate
    """One less the mean IoU of the kept boxes."""
    bias: Estimate
    """The largest change that the boxes have in common: of their place or size, along one side."""

    @classmethod
    def of(cls, images: Sequence[Matched]) -> "DetectionErrors":
        shown = np.array([[len(_shown(image, side)) for side in (0, 1)] for image in images])
        changes = [np.reshape([_changes(*pair) for pair in x.kept], (-1, 6)) for x in images]
        sums, sizes = np.array([x.sum(axis=0) for x in changes]), np.array([*map(len, changes)])
        most_moved = 2 + np.abs(sums[:, 2:].sum(axis=0)).argmax()
        return cls(
            count=_size_of_ratio(shown[:, 1] - shown[:, 0], shown[:, 0]),
            score=_size_of_ratio(sums[:, 0], sizes),
            overlap=_size_of_ratio(sums[:, 1], sizes),
            bias=_size_of_ratio(sums[:, most_moved], sizes),
        )


def _shown(image: Matched, side: int) -> list[Detection]:
    own = [*(pair[side] for pair in image.kept), *(image.lost, image.new)[side]]
    return [*filter(is_shown, own)]


def _changes(before: Detection, after: Detection) -> list[float]:
    """Return the changes of the score, the overlap, the centre and the sides."""
    old, new = (np.reshape(x["box"], (2, 2)) for x in (before, after))
    sides = np.abs(old[1] - old[0]).clip(1e-6)
    start, end = (new - old) / sides
    overlap = overlaps(old.reshape(1, 4), new.reshape(1, 4)).item()
    return [abs(after["score"] - before["score"]), 1 - overlap, *(start + end) / 2, *(end - start)]


def _size_of_ratio(amounts: np.ndarray, counts: np.ndarray) -> Estimate:
    """Estimate the ratio of two sums over the images, without its sign."""
    ratio = bootstrap(lambda rows: amounts[rows].sum() / max(counts[rows].sum(), 1), len(counts))
    ratio = -ratio if ratio.value < 0 else ratio
    return ratio.model_copy(update={"low": max(ratio.low, 0), "high": max(ratio.high, -ratio.low)})


def moved_one_way(images: Sequence[Matched]) -> str | None:
    """Describe any plain shift of the scores, to which mAP is blind and a threshold is not."""
    before, after = (
        [Counter(x["label"] for x in _shown(image, side)) for image in images] for side in (0, 1)
    )
    for label in sorted({label for image in (*before, *after) for label in image}):
        old, new = (np.array([image[label] for image in side]) for side in (before, after))
        if is_shifted(new - old, old.sum()):
            return f"shows {new.sum()} detections of {label!r}, and fp32's {old.sum()}"
    scores = [np.reshape([[x["score"] for x in pair] for pair in x.kept], (-1, 2)) for x in images]
    sure = (pairs[pairs.max(axis=1) > SURE].clip(max=_SATURATED) for pairs in scores)
    old, new = np.transpose([logit(pairs).sum(axis=0) for pairs in sure])
    if is_shifted(new - old, old.sum()):
        return f"makes its detections {'more' if new.sum() > old.sum() else 'less'} sure"
    return None


def is_shifted(changes: np.ndarray, total: float) -> bool:
    """Tell whether the changes add up to a large share of the total, and to more than chance."""
    return bool(abs(sum(changes)) > max(SKEW * total, SIGMAS * float(np.linalg.norm(changes))))


def match_queries(scores: StoredOutput, boxes: StoredOutput) -> list[Matched]:
    """Match two models' detections in each image, for a model whose task is not detection.

    There are no matches if its boxes are offsets, and not boxes yet.
    """
    images = []
    for logits, places in zip(scores.batches(False), boxes.batches(False), strict=True):
        for index in range(len(logits.real)):
            old, now = (
                (x[index].reshape(-1, x.shape[-1]), y[index].reshape(-1, 4))
                for x, y in ((logits.expected, places.expected), (logits.actual, places.actual))
            )
            if (old[1][:, 2:] < 0).any():
                return []
            # Of many centres and sizes, as DETR gives them, some size is less than its centre.
            are_corners = bool((old[1][:, 2:] >= old[1][:, :2]).all())
            head = Queries(Queries.guessed(old[0]).has_background, are_corners)
            images.append(
                match(*(named(head.detections(*side), None, SHOWN) for side in (old, now)))
            )
    return images
