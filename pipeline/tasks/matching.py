"""Which detections two models share, whichever of their queries or anchors gave them.

A detection counts if either model shows it, as ``predict`` would. The other model has it too if it
shows that class on nearly the same box, or hides it with nearly the same score. So a score that
wavers around the threshold is no change.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline_runtime.predictors.detection import Detection, is_shown
from pipeline_runtime.predictors.heads import WAVERING, overlaps

_OVERLAP = 0.8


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
