"""Retrieval between images and their captions, in both directions."""

from collections import Counter
from collections.abc import Iterable
from typing import Any
from zlib import crc32

import numpy as np

from pipeline.tasks.metrics import TOP1, TOP5, Metric
from pipeline.tasks.scores import Case, Scores, Statistic, objects
from pipeline.tasks.two_towers.labels import captions_in, captions_of
from pipeline_runtime.batching import LOGITS, Batch

TEXT_TO_IMAGE = Metric(
    name="text_to_image_top1", title="Top-1 from caption to image", is_percentage=True, style=".1f"
)
_OWN = "its own caption"


def score_captions(batches: Iterable[Batch]) -> Scores:
    """Score batches whose logits have a column for each different caption of them all."""
    labels, best_five = list[Any](), []
    highest, best_image = np.array(-np.inf), np.array(-1)
    for batch in batches:
        logits = np.nan_to_num(batch.arrays[LOGITS], nan=-np.inf)
        best_five += np.argsort(-logits, axis=1, kind="stable")[:, :5].tolist()
        is_higher = logits.max(axis=0) > highest
        best_image = np.where(is_higher, logits.argmax(axis=0) + len(labels), best_image)
        highest = np.maximum(highest, logits.max(axis=0))
        labels += batch.labels
    if not (columns := captions_in(labels)):
        return Scores()
    own = [{columns[caption] for caption in captions_of(label)} for label in labels]
    # A report holds no sample's words.
    names = [f"another image's caption, {crc32(str(x).encode()):08x}" for x in columns]
    pairs = list(zip(own, best_five, strict=True))
    said = [_OWN if five[0] in right else names[five[0]] for right, five in pairs]
    known = [index for index, right in enumerate(own) if right]
    hits = {
        TOP1: [said[index] == _OWN for index in known],
        TOP5: [not right.isdisjoint(five) for right, five in pairs if right],
        TEXT_TO_IMAGE: [column in own[image] for column, image in enumerate(best_image.tolist())],
    }
    cases = [Case((index,), x, _OWN if own[index] else None) for index, x in enumerate(said)]
    commonest = max(Counter(column for right in own for column in right).values()) / len(known)
    return Scores(
        objects(said),
        {metric.name: Statistic.rate(np.array(found)) for metric, found in hits.items()},
        (objects([said[index] for index in known]), objects([_OWN] * len(known))),
        cases,
        commonest,
        "every image has the same caption" if commonest == 1 else None,
    )
