"""How well scores put samples in the order of their labels. Each takes a table of both."""

import numpy as np

from pipeline.tasks.scores import Statistic
from pipeline_runtime.predictors.chances import as_chances

_FEWEST = 20


def area_under_curve(table: np.ndarray) -> float:
    """Return the probability that a 1 outranks a 0, with ties counted as half."""
    scores, is_one = table[:, 0], table[:, 1] == 1
    others = np.sort(scores[~is_one])
    if not len(others) or not is_one.any():
        return float("nan")
    below = sum(np.searchsorted(others, scores[is_one], side) for side in ("left", "right"))
    return float(np.mean(below) / (2 * len(others)))


def spearman(table: np.ndarray) -> float:
    """Return the mean Spearman correlation over the targets. The scores' columns come first."""
    ranks = np.stack([_ranks(column) for column in table.T]) - (len(table) + 1) / 2
    scores, labels = np.split(ranks, 2)
    lengths = np.sqrt((scores**2).sum(axis=1) * (labels**2).sum(axis=1))
    # A constant has no correlation, and a constant target is left out.
    each = ((scores * labels).sum(axis=1) / np.where(lengths, lengths, np.nan))[labels.any(axis=1)]
    return float(np.mean(each)) if len(each) else float("nan")


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return ranks, with ties averaged. SciPy's ``rankdata`` would dominate a bootstrap's time."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


def too_few_of_a_class(is_one: np.ndarray) -> str | None:
    """Return a doubt if one label is so rare that resampling cannot show its uncertainty."""
    count = int(min(is_one.sum(), (is_one == 0).sum()))
    return (
        f"the rarer label has only {count} samples, of the {_FEWEST} it takes"
        if count < _FEWEST
        else None
    )


def label_error(table: np.ndarray) -> Statistic:
    """Return the absolute error, as a share of that of always giving the mean label."""
    scores, truth = np.split(table, 2, axis=1)
    scores = as_chances(scores) if np.isin(truth, (0, 1)).all() else scores
    spread = np.abs(truth - truth.mean(axis=0)).mean(axis=0)
    return Statistic(np.mean, np.abs(scores - truth) / np.where(spread, spread, np.inf), "smooth")
