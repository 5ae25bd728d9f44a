"""Every output against fp32's, by the measure that its role calls for."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from pipeline.evaluate.detections import (
    SIGMAS,
    SKEW,
    DetectionErrors,
    Detections,
    is_shifted,
    match_queries,
    moved_one_way,
)
from pipeline.evaluate.intervals import Estimate, pooled_rate, rate
from pipeline.evaluate.output_error import (
    OutputError,
    OutputRows,
    View,
    divergence,
    log_odds,
    output_error,
    without_row_offsets,
)
from pipeline.evaluate.stored_outputs import StoredOutput
from pipeline.tasks.matching import Matched

_AS_IT_IS = View()
_SCORES = View(without_row_offsets, is_centred=False)
_VIEWS: dict[str, tuple[View, ...]] = {
    "class_scores": (_SCORES,),
    "token_scores": (_SCORES,),
    "pixel_scores": (_SCORES,),
    "probabilities": (View(log_odds, least_channel=0.5),),
    # They may be scores, whose rows' offsets can vary far more than the scores themselves.
    "unknown": (_AS_IT_IS, View(without_row_offsets)),
}
# In fewer channels, removing a row's offset would mix quantities of unlike units.
_FEWEST_SCORES = 8
_SLACK = 0.01
_FEWEST_LOST = 3


class OutputFidelity(BaseModel, frozen=True):
    name: str
    role: str
    unjudged: str | None = None
    """Why it could not be compared."""
    broken: int = 0
    """The samples on which it is NaN, infinite, unmasked, or no longer a probability."""
    error: OutputError | None = None
    kl: Estimate | None = None
    agreement: Estimate | None = None
    """The share of labels or detections that equal fp32's."""
    changes: str | None = None
    """What lies behind ``agreement``, in words."""
    detections: Detections | None = None
    detection_errors: DetectionErrors | None = None
    skew: str | None = None
    """How its decisions have plainly moved one way, in words. A rare one costs little agreement."""
    is_distribution: bool = False
    is_constant: bool = False
    """Whether fp32's is the same for every sample."""
    lacks_pairs: bool = False
    """Whether it relates the samples of a batch to each other, and no batch held two."""


def views_for(role: str, width: int) -> tuple[View, ...]:
    views = _VIEWS.get(role, (_AS_IT_IS,))
    if width == 1 and views == (_SCORES,):
        return (_AS_IT_IS,)
    return views if width >= _FEWEST_SCORES else views[:1]


def output_fidelity(
    outputs: Sequence[StoredOutput], matched: Mapping[str, Sequence[Matched]] | None = None
) -> list[OutputFidelity]:
    """Measure each output against fp32's.

    ``matched`` has a detection task's images, under the outputs that they are made from.
    """
    matched = matched or _matched(outputs)
    return [_detections(x, matched.get(x.spec.name, ())) or _measure(x) for x in outputs]


def _measure(output: StoredOutput) -> OutputFidelity:
    name, role = output.spec.name, str(output.spec.role)
    if output.obstacle:
        broken, skew = _beyond_shape(output)
        return OutputFidelity(
            name=name, role=role, unjudged=output.obstacle, broken=broken, skew=skew
        )
    could_be = role in _VIEWS
    is_distribution = could_be and all(_add_up(r.expected[r.real]).all() for r in output.batches())
    role = "probabilities" if is_distribution else role
    found = _compare_rows(output.batches, name, role)
    if not output.has_values:
        return OutputFidelity(name=name, role=role, unjudged="fp32's holds no finite number")
    update: dict[str, Any] = {"broken": output.broken, "is_distribution": is_distribution}
    update["lacks_pairs"] = output.lacks_pairs
    if role == "probabilities":
        update["broken"] += _count_improper(
            output.batches(), lambda x: np.abs(x - 0.5) <= 0.5 + _SLACK
        )
    elif could_be and all(_are_log_chances(r.expected[r.real]).all() for r in output.batches()):
        update["broken"] += _count_improper(output.batches(), _are_log_chances)
    if role == "label_scores" or (role == "probabilities" and not is_distribution):
        edge = 0.5 if role == "probabilities" else 0
        decided = (OutputRows(r.expected > edge, r.actual > edge, r.real) for r in output.batches())
        update["skew"] = _skew(decided)
    return found.model_copy(update=update)


def _beyond_shape(output: StoredOutput) -> tuple[int, str | None]:
    """Find what shows though the shapes differ: NaN, and a length that has moved one way."""
    if None in (*output.expected_shapes, *output.actual_shapes):
        return 0, None
    broken = sum(
        bool(np.isfinite(before).all() and not np.isfinite(after).all())
        for before, after in output.pairs()
    )
    before, after = (
        np.array([*map(math.prod, side)], float)
        for side in (output.expected_shapes, output.actual_shapes)
    )
    if is_shifted(after - before, before.sum()):
        return broken, f"holds {after.sum():,.0f} numbers in all, and fp32's {before.sum():,.0f}"
    return broken, None


def _compare_rows(
    batches: Callable[[], Iterable[OutputRows]], name: str, role: str
) -> OutputFidelity:
    if role in ("label", "ranking"):
        return _labels(batches, name, role)
    width = next(iter(batches())).expected.shape[-1]
    errors = [output_error(batches, view) for view in views_for(role, width)]
    worst = OutputError(
        overall=max((error.overall for error in errors), key=lambda estimate: estimate.value),
        worst_channel=errors[0].worst_channel,
        worst_samples=max(error.worst_samples for error in errors),
    )
    kl = divergence(batches()) if views_for(role, width) == (_SCORES,) else None
    return OutputFidelity(
        name=name, role=role, error=worst, kl=kl, is_constant=errors[0].is_constant
    )


def _add_up(chances: np.ndarray, slack: float = 1e-3) -> np.ndarray:
    """Tell for each row whether it is a distribution."""
    is_row = chances.shape[-1] > 1
    return (chances >= 0).all(axis=-1) & (np.abs(chances.sum(axis=-1) - 1) < slack) & is_row


def _are_log_chances(values: np.ndarray) -> np.ndarray:
    return _add_up(np.exp(values.clip(max=1)), 10 * _SLACK)


def _count_improper(batches: Iterable[OutputRows], fits: Callable[[np.ndarray], np.ndarray]) -> int:
    """Count the samples in which fp32's values fit, and the other model's do not."""
    wrong = (fits(rows.expected) & ~fits(rows.actual) for rows in batches)
    return sum(int(x.reshape(len(x), -1).any(axis=1).sum()) for x in wrong)


def _skew(batches: Iterable[OutputRows]) -> str | None:
    """Describe a label that the final model plainly gives more or less often, if there is one.

    Rounding moves decisions both ways, and McNemar's test tells that from a shift.
    """
    given, lost, gained = Counter[int](), Counter[int](), Counter[int]()
    for rows in batches:
        before, after = (x[rows.real].ravel().astype(int) for x in (rows.expected, rows.actual))
        for counter, labels in (
            (given, before),
            (lost, before[before != after]),
            (gained, after[before != after]),
        ):
            counter.update(dict(zip(*np.unique(labels, return_counts=True), strict=True)))
    for label in lost | gained:
        net, moved = gained[label] - lost[label], gained[label] + lost[label]
        is_one_way = abs(net) > max(SKEW * given[label], SIGMAS * moved**0.5)
        if is_one_way or lost[label] == given[label] >= _FEWEST_LOST:
            return f"gives {label} in {given[label] + net} places, and fp32's in {given[label]}"
    return None


def _labels(batches: Callable[[], Iterable[OutputRows]], name: str, role: str) -> OutputFidelity:
    shares, answers = [], set()
    for rows in batches():
        for before, after, real in zip(rows.expected, rows.actual, rows.real, strict=True):
            before, after = before[real], after[real]
            same = before == after
            if role == "ranking":
                # Half for the first place, and half for the members: the rest are near ties.
                same = (
                    same[..., :1] / 2 + (before[..., None] == after[..., None, :]).any(axis=-1) / 2
                )
            shares.append(same.mean() if same.size else 1)
            answers.add(hash(before.tobytes()))
    skew = _skew(batches()) if role == "label" else None
    return OutputFidelity(
        name=name,
        role=role,
        agreement=rate(np.array(shares)),
        skew=skew,
        is_constant=len(answers) == 1,
    )


def _matched(outputs: Sequence[StoredOutput]) -> dict[str, list[Matched]]:
    """Match the detections of a model that gives boxes and scores, under both outputs' names."""
    by_role = {output.spec.role: output for output in reversed(outputs) if not output.obstacle}
    scores, boxes = by_role.get("token_scores"), by_role.get("boxes")
    if not (scores and boxes and scores.spec.shape[:-1] == boxes.spec.shape[:-1]):
        return {}
    return dict.fromkeys((scores.spec.name, boxes.spec.name), match_queries(scores, boxes))


def _detections(output: StoredOutput, images: Sequence[Matched]) -> OutputFidelity | None:
    """Measure an output by its detections, or return ``None`` if fp32 detects nothing."""
    if not ((counts := Detections.of(images)).kept or counts.lost):
        return None
    return OutputFidelity(
        name=output.spec.name,
        role="detections",
        broken=_beyond_shape(output)[0],
        agreement=pooled_rate(np.array([image.counts for image in images])),
        changes=str(counts),
        detections=counts,
        detection_errors=DetectionErrors.of(images),
        skew=moved_one_way(images),
    )


def compare_sketches(
    old: np.ndarray, new: np.ndarray, name: str, role: str, is_folded: bool
) -> OutputFidelity:
    """Compare two runs' stored forms of an output, with a row for each sample that they share."""
    rows = [OutputRows(old[:, np.newaxis], new[:, np.newaxis], np.ones((len(old), 1), bool))]
    if role in ("label", "ranking") and not is_folded:
        return _labels(lambda: rows, name, role)
    view = replace(views_for(role, old.shape[1])[0], transform=_AS_IT_IS.transform)
    error = output_error(lambda: rows, view)
    if is_folded:
        # A few sums give no channel, and one sample's error only to within a factor of two.
        error = error.model_copy(
            update={"worst_channel": 0, "worst_samples": error.worst_samples / 2}
        )
    return OutputFidelity(name=name, role=role, error=error)
