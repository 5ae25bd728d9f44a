"""COCO's mean average precision, in a form that is quick to resample over images.

faster-coco-eval says once which detections are right at each of the ten IoU thresholds. A resample
only gives each image a weight, so its curves are running sums in an order that never changes:

    precision = Σ weights of the right ones so far / Σ weights of all that count so far
    recall    = Σ weights of the right ones so far / Σ weights of the class's objects

An image's row, which reports store, has an F1's two counts for its sure detections, the number of
its objects, their classes, and then the class, score and outcome of each detection.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from pipeline.tasks.scores import Statistic, objects
from pipeline_runtime.predictors.heads import CLASS, SCORE, SURE

THRESHOLDS = 10
"""An outcome has a bit for being right at each, and above those, one for lying in a crowd."""
_RECALLS = np.linspace(0, 1, 101)
_COUNT = 2


def evidence(found: Sequence[np.ndarray], labels: Sequence[dict[str, Any]]) -> np.ndarray:
    rows = []
    for detections, label, outcomes in zip(found, labels, _outcomes(found, labels), strict=True):
        classes = [c for c, is_crowd in _classes(label) if not is_crowd]
        sure = outcomes[(detections[:, SCORE] > SURE) & (outcomes >> THRESHOLDS & 1 == 0)]
        counts = 2 * (sure & 1).sum(), len(sure) + len(classes), len(classes)
        rows.append(np.r_[counts, classes, np.c_[detections[:, [CLASS, SCORE]], outcomes].ravel()])
    return objects(rows)


def checked_row(row: list[float]) -> list[float]:
    rest = len(row) - _COUNT - 1
    if rest < 0 or row[_COUNT] not in range(rest % 3, rest + 1, 3):
        raise ValueError("expected three counts, the objects, and three numbers for each detection")
    return row


def _classes(label: dict[str, Any]) -> list[tuple[int, bool]]:
    crowds = label.get("crowds") or [False] * len(label["classes"])
    return list(zip(label["classes"], crowds, strict=True))


def _outcomes(found: Sequence[np.ndarray], labels: Sequence[dict[str, Any]]) -> list[np.ndarray]:
    """Each class of an image is an image to the library, which would try every pair of the two."""
    from faster_coco_eval import COCO, COCOeval_faster

    truths, guesses, places = list[Any](), list[Any](), list[tuple[int, np.ndarray]]()

    def add(to: list[Any], box: Sequence[float], **fields: Any) -> None:
        x0, y0, x1, y1 = map(float, box)
        ids = {"id": len(to) + 1, "image_id": len(places), "category_id": 0}
        to.append({**ids, "bbox": [x0, y0, x1 - x0, y1 - y0], "area": 1, **fields})

    for image, (detections, label) in enumerate(zip(found, labels, strict=True)):
        by_class = defaultdict(list)
        for box, (number, is_crowd) in zip(label["boxes"], _classes(label), strict=True):
            by_class[number].append((box, is_crowd))
        for number, boxes in by_class.items():
            if len(rows := np.flatnonzero(detections[:, CLASS] == number)):
                for box, is_crowd in boxes:
                    add(truths, box, iscrowd=int(is_crowd))
                for row in detections[rows].tolist():
                    add(guesses, row[:4], score=row[SCORE])
                places.append((image, rows))
    outcomes = [np.zeros(len(detections), int) for detections in found]
    if not places:
        return outcomes
    index = {"images": [{"id": n} for n in range(len(places))], "categories": [{"id": 0}]}
    both = (COCO({**index, "annotations": side}) for side in (truths, guesses))
    evaluation = COCOeval_faster(*both, "bbox", separate_eval=True)
    evaluation.params.areaRng = evaluation.params.areaRng[:1]
    evaluation.evaluate()
    for (image, rows), result in zip(places, evaluation._evalImgs_cpp, strict=True):
        partners, _, _, _, in_crowd, *_ = result.__getstate__()
        bits = np.r_[np.greater(partners, 0) & np.logical_not(in_crowd), in_crowd]
        outcomes[image][rows] = 2 ** np.arange(2 * THRESHOLDS) @ bits.reshape(-1, len(rows))
    return outcomes


class AveragePrecision(Statistic):
    """The mean over the first ``thresholds``, and over the classes that have objects."""

    def __init__(self, table: np.ndarray, thresholds: int = THRESHOLDS) -> None:
        super().__init__(lambda rows: _Curves(rows, thresholds).mean(), table, "smooth")
        self._curves, self._known = _Curves(table, thresholds), dict[int, float]()

    def of(self, chosen: np.ndarray) -> float:
        """Its own interval and the drop's draw the same resamples."""
        if (key := xxh3_64_intdigest(chosen.tobytes())) not in self._known:
            self._known[key] = self._curves.mean(np.bincount(chosen, minlength=self.n))
        return self._known[key]


class _Curves:
    def __init__(self, table: np.ndarray, thresholds: int) -> None:
        parts = [np.split(row[_COUNT + 1 :], [int(row[_COUNT])]) for row in table]
        self._object_images, self._images = (
            np.repeat(np.arange(len(parts)), [len(part[side]) // width for part in parts])
            for side, width in enumerate((1, 3))
        )
        truths, detections = (np.concatenate(side) for side in zip(*parts, strict=True))
        known, self._object_classes = np.unique(truths, return_inverse=True)
        classes, scores, outcomes = detections.reshape(-1, 3).T
        order = np.lexsort((-scores, classes))
        order = order[np.isin(classes[order], known)]
        self._images, classes = self._images[order], np.searchsorted(known, classes[order])
        bits = outcomes[order].astype(int) >> np.arange(thresholds)[:, np.newaxis]
        # Only the right ones and those in crowds are points of a curve, and they are few.
        level, self._places = np.nonzero(bits & (1 | 1 << THRESHOLDS))
        self._is_right = bits[level, self._places] & 1
        self._classes, self._thresholds = classes[self._places], thresholds
        self._curve = level * len(known) + self._classes
        self._curve_starts = np.searchsorted(self._curve, self._curve)
        self._class_starts = np.searchsorted(classes, self._classes)
        self._count = len(parts)

    def mean(self, image_weights: np.ndarray | None = None) -> float:
        image_weights = np.ones(self._count, int) if image_weights is None else image_weights
        wanted = np.bincount(self._object_classes, image_weights[self._object_images])
        if not wanted.any():
            return float("nan")
        weights = image_weights[self._images]
        own, running = weights[self._places], np.r_[0, weights.cumsum()]
        right, in_crowds = (self._so_far(own * (self._is_right == flag)) for flag in (1, 0))
        counted = running[self._places + 1] - running[self._class_starts] - in_crowds
        # The best precision at this recall or a higher one. The offsets keep the curves apart.
        offsets = 2 * self._curve
        best = np.maximum.accumulate((right / counted.clip(1) - offsets)[::-1])[::-1] + offsets
        reached = np.searchsorted(_RECALLS, right / wanted[self._classes].clip(1), side="right")
        is_first = self._curve_starts == np.arange(len(reached))
        steps = reached - np.where(is_first, 0, np.roll(reached, 1))
        return float((best * steps).sum() / len(_RECALLS) / self._thresholds / (wanted > 0).sum())

    def _so_far(self, weights: np.ndarray) -> np.ndarray:
        running = np.r_[0, weights.cumsum()]
        return running[1:] - running[self._curve_starts]
