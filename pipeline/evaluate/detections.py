"""Judging a detector's outputs by the detections that they make, and not number by number."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy.special import logit

from pipeline.evaluate.stored_outputs import StoredOutput
from pipeline.tasks.detection.heads import Queries
from pipeline.tasks.detection.matching import Matched, match, named

_SUREST = 0.9
_SKEW, _SIGMAS = 0.25, 3.5
_SATURATED = 0.999


class Detections(BaseModel, frozen=True):
    """Those that fp32 or the final model is sure of."""

    kept: int
    lost: int
    new: int
    surest: int
    """Those that fp32 scores over 0.9."""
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


def moved_one_way(images: Sequence[Matched]) -> str | None:
    """mAP is blind to scores that all move one way, and a threshold in use is not."""
    counts, nets = Detections.of(images), [len(x.new) - len(x.lost) for x in images]
    if _is_shifted(nets, old := counts.kept + counts.lost):
        return f"gives {old + sum(nets)} sure detections, and fp32's {old}"
    scores = [np.reshape([[x["score"] for x in pair] for pair in x.kept], (-1, 2)) for x in images]
    before, after = np.transpose([logit(x.clip(max=_SATURATED)).sum(axis=0) for x in scores])
    if _is_shifted(after - before, before.sum()):
        return f"makes its detections {'more' if after.sum() > before.sum() else 'less'} sure"
    return None


def _is_shifted(changes: Sequence[float], total: float) -> bool:
    return bool(abs(sum(changes)) > max(_SKEW * total, _SIGMAS * float(np.linalg.norm(changes))))


def match_queries(scores: StoredOutput, boxes: StoredOutput) -> list[Matched]:
    """For a model of another task. Nothing if its boxes are offsets, and not boxes yet."""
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
            images.append(match(*(named(head.detections(*side), None) for side in (old, now))))
    return images
