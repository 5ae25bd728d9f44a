"""Every output against fp32's, by the measure that its role calls for."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from pipeline.evaluate.detections import match_detections
from pipeline.evaluate.intervals import Estimate, rate
from pipeline.evaluate.output_error import (
    OutputError,
    Rows,
    View,
    divergence,
    log_odds,
    output_error,
    without_row_offsets,
)
from pipeline.evaluate.stored_outputs import StoredOutput

_AS_IT_IS = View()
_SCORES = View(without_row_offsets, is_centred=False)
_VIEWS: dict[str, tuple[View, ...]] = {
    "class_scores": (_SCORES,),
    "token_scores": (_SCORES,),
    "probabilities": (View(log_odds, least_channel=0.5),),
    # They may be scores, whose rows' offsets can vary far more than the scores themselves.
    "unknown": (_AS_IT_IS, View(without_row_offsets)),
}
# In fewer channels, removing a row's offset would mix quantities of unlike units.
_FEWEST_SCORES = 8
_SLACK = 0.01
_LOST = 0.5


class OutputFidelity(BaseModel, frozen=True):
    name: str
    role: str
    unjudged: str | None = None
    """Why it could not be compared."""
    broken: int = 0
    """The samples on which it is NaN, infinite, or for probabilities outside 0 to 1."""
    error: OutputError | None = None
    kl: Estimate | None = None
    agreement: Estimate | None = None
    """For labels and detections."""
    changes: str | None = None
    """What lies behind ``agreement``, in words."""
    lost_label: int | None = None
    """One that fp32 gives, and the final model plainly does not give to the same samples."""


def views_for(role: str, width: int) -> tuple[View, ...]:
    views = _VIEWS.get(role, (_AS_IT_IS,))
    if width == 1 and views == (_SCORES,):
        return (_AS_IT_IS,)
    return views if width >= _FEWEST_SCORES else views[:1]


def output_fidelity(outputs: Sequence[StoredOutput]) -> list[OutputFidelity]:
    detected = _detections(outputs)
    return [detected.get(output.spec.name) or _measure(output) for output in outputs]


def _measure(output: StoredOutput) -> OutputFidelity:
    name, role = output.spec.name, str(output.spec.role)
    if output.obstacle:
        return OutputFidelity(name=name, role=role, unjudged=output.obstacle)
    if role in ("class_scores", "unknown") and all(map(_is_a_distribution, output.batches())):
        role = "probabilities"
    found = _compare_rows(output.batches, name, role)
    broken = output.broken
    if role == "probabilities":
        broken += sum(
            _count_improper(r.actual) - _count_improper(r.expected) for r in output.batches()
        )
    return found.model_copy(update={"broken": max(broken, 0)})


def _compare_rows(batches: Callable[[], Iterable[Rows]], name: str, role: str) -> OutputFidelity:
    if role == "label":
        return _labels(batches(), name)
    width = next(iter(batches())).expected.shape[-1]
    errors = [output_error(batches, view) for view in views_for(role, width)]
    worst = OutputError(
        overall=max((error.overall for error in errors), key=lambda estimate: estimate.value),
        worst_channel=errors[0].worst_channel,
        worst_samples=max(error.worst_samples for error in errors),
    )
    kl = divergence(batches()) if views_for(role, width) == (_SCORES,) else None
    return OutputFidelity(name=name, role=role, error=worst, kl=kl)


def _is_a_distribution(rows: Rows) -> bool:
    chances = rows.expected[rows.real]
    return bool((chances >= 0).all()) and np.allclose(chances.sum(axis=-1), 1, atol=1e-3)


def _count_improper(chances: np.ndarray) -> int:
    return int((np.abs(chances - 0.5) > 0.5 + _SLACK).any(axis=tuple(range(1, chances.ndim))).sum())


def _labels(batches: Iterable[Rows], name: str) -> OutputFidelity:
    shares, given, kept = [], Counter[int](), Counter[int]()
    for rows in batches:
        for before, after, real in zip(rows.expected, rows.actual, rows.real, strict=True):
            before, same = before[real], (before == after)[real]
            shares.append(same.mean() if same.size else 1)
            # A sample speaks once for each label in it, however many pixels or tokens have it.
            labels, places = np.unique(before.ravel(), return_inverse=True)
            is_kept = 2 * np.bincount(places, same.ravel()) >= np.bincount(places)
            given.update(labels.astype(int).tolist())
            kept.update(labels[is_kept].astype(int).tolist())
    agreement = rate(np.array(shares))
    lost = (k for k, count in given.items() if rate(np.arange(count) < kept[k]).high < _LOST)
    return OutputFidelity(name=name, role="label", agreement=agreement, lost_label=next(lost, None))


def _detections(outputs: Sequence[StoredOutput]) -> dict[str, OutputFidelity]:
    """For boxes and their scores. Empty unless fp32 detects something."""
    by_role = {output.spec.role: output for output in reversed(outputs) if not output.obstacle}
    scores, boxes = by_role.get("token_scores"), by_role.get("boxes")
    if not (scores and boxes and scores.spec.shape[:-1] == boxes.spec.shape[:-1]):
        return {}
    matches = match_detections(zip(scores.batches(False), boxes.batches(False), strict=True))
    if not (total := matches.kept + matches.lost):
        return {}
    agreement = rate(np.arange(total + matches.new) < matches.kept)
    changes = f"{matches.lost} of {total} detections were lost, and {matches.new} are new"
    return {
        x.spec.name: OutputFidelity(
            name=x.spec.name,
            role="detections",
            broken=x.broken,
            agreement=agreement,
            changes=changes,
        )
        for x in (scores, boxes)
    }


def compare_sketches(
    old: np.ndarray, new: np.ndarray, name: str, role: str, is_folded: bool
) -> OutputFidelity:
    """Two runs' stored forms of an output, with a row for each sample that they share."""
    rows = [Rows(old[:, np.newaxis], new[:, np.newaxis], np.ones((len(old), 1), bool))]
    if role == "label" and not is_folded:
        return _labels(rows, name)
    view = replace(views_for(role, old.shape[1])[0], transform=_AS_IT_IS.transform)
    error = output_error(lambda: rows, view)
    if is_folded:
        # A few sums give no channel, and one sample's error only to within a factor of two.
        error = error.model_copy(
            update={"worst_channel": 0, "worst_samples": error.worst_samples / 2}
        )
    return OutputFidelity(name=name, role=role, error=error)
