"""Intersection over union, from counts of pixels that are added up over the images.

An image's row holds its right and its labelled pixels. Then it holds the number, the intersection
and the union of each class that its mask or its prediction has.
"""

from collections.abc import Iterable

import numpy as np

from pipeline.tasks.scores import Statistic

_MOST_CLASSES = 2**15


def confusion(said: np.ndarray, meant: np.ndarray, count: int) -> np.ndarray:
    """Count the pixels of each true class, in rows, by their predicted class."""
    pairs = meant.astype(np.int64) * count + said
    return np.bincount(pairs, minlength=count**2).reshape(count, count)


def evidence(counts: np.ndarray, ignored: int | None) -> np.ndarray:
    """Return an image's row, given its confusion matrix."""
    both = counts.diagonal()
    either = counts.sum(axis=0) + counts.sum(axis=1) - both
    classes = np.setdiff1d(np.flatnonzero(either), [] if ignored is None else [ignored])
    return np.r_[both.sum(), counts.sum(), np.c_[classes, both[classes], either[classes]].ravel()]


def checked_row(row: list[float]) -> list[float]:
    if len(row) % 3 != 2 or min(row) < 0 or max(row[2::3], default=0) >= _MOST_CLASSES:
        raise ValueError("it is no row of pixel counts")
    return row


def pixel_accuracy(table: np.ndarray) -> Statistic:
    return share(np.array([row[:2] for row in table]))


def share(counts: np.ndarray) -> Statistic:
    """Return the share of all pixels, from each image's hits and trials."""
    return Statistic(lambda rows: rows[:, 0].sum() / max(rows[:, 1].sum(), 1), counts, "smooth")


class MeanIou(Statistic):
    """The mean over the classes that a mask or a prediction has."""

    def __init__(self, table: np.ndarray) -> None:
        super().__init__(lambda rows: MeanIou(rows).of(np.arange(len(rows))), table, "smooth")
        self._images = np.repeat(np.arange(len(table)), [len(row) // 3 for row in table])
        self._counts = np.concatenate([row[2:] for row in table]).reshape(-1, 3).T

    def by_class(self, chosen: np.ndarray) -> dict[int, float]:
        weights = np.bincount(chosen, minlength=self.n)[self._images]
        classes, *counts = self._counts
        both, either = (np.bincount(classes.astype(int), weights * x) for x in counts)
        present = np.flatnonzero(either)
        return dict(zip(present.tolist(), (both[present] / either[present]).tolist(), strict=True))

    def of(self, chosen: np.ndarray) -> float:
        ious = self.by_class(chosen)
        return sum(ious.values()) / max(len(ious), 1)

    def fall_to(self, other: Statistic, chosen: np.ndarray) -> float:
        """Return the fall in the mean, or in that over the same classes if it is larger.

        A few stray pixels add a class with an IoU of 0. If it vanishes, the mean hides a real loss.
        """
        assert isinstance(other, MeanIou)
        before, after = self.by_class(chosen), other.by_class(chosen)
        old, new = sum(before.values()), sum(after.values())
        plain = old / max(len(before), 1) - new / max(len(after), 1)
        return max(plain, (old - new) / max(len(before | after), 1))


def best_renumbered(counts: np.ndarray) -> float:
    """Return the highest mean IoU that any renumbering of the predicted classes would give."""
    from scipy.optimize import linear_sum_assignment

    rows = counts[counts.any(axis=1)]
    ious = rows / (rows.sum(axis=1, keepdims=True) + rows.sum(axis=0) - rows)
    return float(ious[linear_sum_assignment(ious, maximize=True)].mean())


def agreement(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Count for each image the pixels that two models give one class, and all its pixels.

    Those that both give the commonest class are left out. A model that had lost every small object
    would otherwise still agree on nearly all pixels.
    """
    same, changed = [], []
    for before, after in pairs:
        is_same = before == after
        same.append(np.bincount(before[is_same & (before >= 0)]))
        changed.append(is_same.size - is_same.sum())
    kept = np.array([np.pad(row, (0, max(map(len, same)) + 1 - len(row))) for row in same])
    hits = kept.sum(axis=1) - kept[:, kept.sum(axis=0).argmax()]
    hits = hits if hits.any() or any(changed) else kept.sum(axis=1)
    return np.c_[hits, hits + changed]
