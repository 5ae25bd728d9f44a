"""Which detections two models share, whichever of their queries or anchors gave them.

A detection counts if either model is sure of it. The other has it too if it gives that class a
fair score on an overlapping box; the gap between the two scores keeps near ties from counting.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, FiniteFloat
from typing_extensions import TypedDict

from pipeline.tasks.detection.heads import CLASS, SCORE, overlaps

SURE, FAIR, _OVERLAP = 0.7, 0.5, 0.65


class Detection(TypedDict):
    label: str
    score: FiniteFloat
    box: Annotated[list[FiniteFloat], Field(min_length=4, max_length=4)]


@dataclass(frozen=True)
class Matched:
    """On one image."""

    kept: list[tuple[Detection, Detection]]
    """As each of the two models has it."""
    lost: list[Detection]
    new: list[Detection]

    @property
    def counts(self) -> tuple[int, int]:
        """Those that both have, and those that either has."""
        return len(self.kept), len(self.kept) + len(self.lost) + len(self.new)


def named(found: np.ndarray, names: Sequence[str] | None, least: float = FAIR) -> list[Detection]:
    known = dict(enumerate(names or ()))
    return [
        Detection(label=known.get(int(x[CLASS]), f"{x[CLASS]:.0f}"), score=x[SCORE], box=x[:4])
        for x in found[found[:, SCORE] > least].round(5).tolist()
    ]


def match(before: Sequence[Detection], after: Sequence[Detection]) -> Matched:
    """One to one, the surest first: two objects that merge into one box are not both kept."""
    boxes = (np.reshape([x["box"] for x in side], (-1, 4)) for side in (before, after))
    labels = [np.array([x["label"] for x in side], object) for side in (before, after)]
    near = overlaps(*boxes) * np.equal.outer(*labels)
    kept, lost, free = [], [], dict(enumerate(after))
    for old, row in zip(before, near, strict=True):
        best = max(free, key=row.__getitem__, default=None)
        if best is not None and row[best] > _OVERLAP:
            kept.append((old, free.pop(best)))
        elif old["score"] > SURE:
            lost.append(old)
    return Matched(
        [pair for pair in kept if max(x["score"] for x in pair) > SURE],
        lost,
        [x for x in free.values() if x["score"] > SURE],
    )
