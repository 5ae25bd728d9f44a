"""Where two sets of predictions on the same samples differ."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pipeline.evaluate.samples import Results, StoredSamples
from pipeline.report.model import ClassIou, ClassLoss, Differences, Flip
from pipeline.tasks.base import Task
from pipeline.tasks.matching import Matched
from pipeline.tasks.scores import as_table

_CLASSES_SHOWN = 10
_ORDER = ("lost", "changed", "gained")


@dataclass(frozen=True)
class SampleResult:
    """One model on one sample."""

    key: str
    label: Any
    prediction: Any
    evidence: list[int | float] | None
    class_names: Mapping[int, str]


Pairs = Sequence[tuple[SampleResult, SampleResult]]


def outcomes(samples: StoredSamples, results: Results) -> list[SampleResult]:
    rows = zip(samples.keys, samples.labels, results.predictions, results.evidence, strict=True)
    return [SampleResult(*row, samples.class_names) for row in rows]


def find_differences(
    pairs: Pairs, task: Task, gallery: int, pictured: Collection[str] = ()
) -> Differences | None:
    """Count and list the predictions that differ, or return ``None`` if a side predicts nothing.

    The gallery prefers the ``pictured`` keys.
    """
    if any(all(pair[side].prediction is None for pair in pairs) for side in (0, 1)):
        return None
    images = task.matched(*([pair[side].prediction for pair in pairs] for side in (0, 1)))
    shown = map(_unmatched, pairs, images) if images else (x for x in pairs if _differ(*x))
    changed = [(before, after, _change(before, after)) for before, after in filter(None, shown)]

    def rank(item: tuple[SampleResult, SampleResult, str]) -> tuple[Any, ...]:
        before, after, change = item
        return (
            before.key not in pictured and after.key not in pictured,
            _ORDER.index(change),
            -task.distance(before.prediction, after.prediction),
        )

    flips = [
        Flip(
            key=before.key if before.key in pictured and after.key not in pictured else after.key,
            change=change,
            label=_label(before, after, task),
            before=task.show(before.prediction, before.class_names),
            after=task.show(after.prediction, after.class_names),
            lost=before.prediction if images else [],
            new=after.prediction if images else [],
            words=task.aligned(before.prediction, after.prediction),
            changed_pixels=task.overlay(before.prediction, after.prediction),
        )
        for before, after, change in sorted(changed, key=rank)[:gallery]
    ]
    return Differences(
        n=len(pairs),
        lost=sum(change == "lost" for *_, change in changed),
        gained=sum(change == "gained" for *_, change in changed),
        changed=len(changed),
        are_scores=any(_is_score(*pair) for pair in pairs),
        flips=flips,
        classes=_class_losses(pairs, task),
        ious=_class_ious(pairs, task),
    )


def _unmatched(
    pair: tuple[SampleResult, SampleResult], found: Matched
) -> tuple[SampleResult, SampleResult] | None:
    """Keep only the detections that the other side lacks, or return ``None`` if there are none."""
    before, after = pair
    if not (found.lost or found.new):
        return None
    return replace(before, prediction=found.lost), replace(after, prediction=found.new)


def _differ(before: SampleResult, after: SampleResult) -> bool:
    if _is_score(before, after) and None not in (before.prediction, after.prediction):
        return abs(after.prediction - before.prediction) > 0.01
    return before.prediction != after.prediction or before.evidence != after.evidence


def _is_score(*results: SampleResult) -> bool:
    return any(isinstance(result.prediction, float) for result in results)


def _change(before: SampleResult, after: SampleResult) -> Literal["lost", "changed", "gained"]:
    # A ranking metric does not say which single samples got better or worse.
    if not before.evidence or not after.evidence or _is_score(before, after):
        return "changed"
    old, new = merit(before.evidence), merit(after.evidence)
    return "lost" if new < old else "gained" if new > old else "changed"


def merit(evidence: Sequence[float]) -> float:
    """Return how right a prediction is, from 0 to 1, given a hit, an F1, or an F1's two counts."""
    if len(evidence) == 1:
        return evidence[0]
    # Where there is nothing to find, an error rate counts each addition as -1.
    return evidence[0] / evidence[1] if evidence[1] else float(evidence[0] >= 0)


def _label(before: SampleResult, after: SampleResult, task: Task) -> str | None:
    texts = (
        task.show(side.label, side.class_names)
        for side in (before, after)
        if side.label is not None
    )
    return " → ".join(dict.fromkeys(texts)) or None


def _class_ious(pairs: Pairs, task: Task) -> list[ClassIou]:
    if not (rows := [(a.evidence, b.evidence) for a, b in pairs if a.evidence and b.evidence]):
        return []
    before, after = (task.class_ious(as_table(side)) for side in zip(*rows, strict=True))
    names = pairs[0][1].class_names
    return [
        ClassIou(number=n, name=task.show([n], names), before=before.get(n), after=after.get(n))
        for n in sorted(before | after)
    ]


def _class_losses(pairs: Pairs, task: Task) -> list[ClassLoss]:
    if not task.predicts_class:
        return []
    hits = defaultdict(list)
    for before, after in pairs:
        if before.evidence and after.evidence:
            hits[before.label].append((int(before.evidence[0]), int(after.evidence[0])))
    classes = [
        ClassLoss(
            name=task.show(label, pairs[0][0].class_names),
            n=len(rows),
            right_before=sum(old for old, _ in rows),
            right_after=sum(new for _, new in rows),
        )
        for label, rows in hits.items()
    ]
    losers = [item for item in classes if item.right_after < item.right_before]
    return sorted(losers, key=lambda c: (c.right_after - c.right_before, c.n))[:_CLASSES_SHOWN]
