"""Which detections two models share, whichever of their queries or anchors gave them.

A detection counts if either model shows it, as ``predict`` would. The other model has it too if it
shows that class on nearly the same box, or hides it with nearly the same score. So a score that
wavers around the threshold is no change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NotRequired

import numpy as np
from pydantic import Field, FiniteFloat
from typing_extensions import TypedDict

from pipeline.tasks.detection.heads import SCORE, WAVERING, overlaps

_OVERLAP = 0.8


class Detection(TypedDict):
    label: str
    score: FiniteFloat
    box: Annotated[list[FiniteFloat], Field(min_length=4, max_length=4)]
    is_hidden: NotRequired[bool]
    """Whether its score is just under the threshold."""


@dataclass(frozen=True)
class Matched:
    """On one image."""

    kept: list[tuple[Detection, Detection]]
    """As each of the two models has it."""
    lost: list[Detection]
    new: list[Detection]

    @property
    def counts(self) -> tuple[int, float]:
        """How many both models have, and how many each has on average.

        So a detection that moves or gets another class is one change, as a classifier's is.
        """
        return len(self.kept), len(self.kept) + (len(self.lost) + len(self.new)) / 2


def named(found: np.ndarray, names: Sequence[str] | None, threshold: float) -> list[Detection]:
    """Return the detections over the threshold, and as hidden ones those just under it."""
    known, detections = dict(enumerate(names or ())), []
    for row in found[found[:, SCORE] > threshold - WAVERING]:
        *box, score, number = row.round(5).tolist()
        detection = Detection(label=known.get(int(number), f"{number:.0f}"), score=score, box=box)
        detections.append(detection if row[SCORE] > threshold else detection | {"is_hidden": True})
    return detections


def is_shown(detection: Detection) -> bool:
    return not detection.get("is_hidden")


def match(before: Sequence[Detection], after: Sequence[Detection]) -> Matched:
    """Pair detections one to one, the surest first, so two that merge are not both kept."""

    def both(field: str) -> list[np.ndarray]:
        return [np.array([x.get(field) for x in side], object) for side in (before, after)]

    near = overlaps(*(np.reshape([x["box"] for x in side], (-1, 4)) for side in (before, after)))
    are_shown = np.logical_and.outer(*(~x.astype(bool) for x in both("is_hidden")))
    wavers = np.abs(np.subtract.outer(*both("score"))) <= WAVERING
    fits = (near > _OVERLAP) & np.equal.outer(*both("label")) & (are_shown | wavers)
    kept, lost, free = [], [], dict(enumerate(after))
    for old, row in zip(before, fits * (near + are_shown), strict=True):
        best = max(free, key=row.__getitem__, default=None)
        if best is not None and row[best]:
            kept.append((old, free.pop(best)))
        elif is_shown(old):
            lost.append(old)
    kept = [pair for pair in kept if any(map(is_shown, pair))]
    return Matched(kept, lost, [*filter(is_shown, free.values())])
