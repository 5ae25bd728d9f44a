"""A vector for each text, scored by how its cosines rank pairs of known similarity.

Each text is a sample. Both texts of a pair have the label ``{"pair": number, "score": score}``.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pipeline.batching import MASK, Arrays, zero_padding
from pipeline.data.store import Batch
from pipeline.signature import Signature
from pipeline.tasks.columns import as_text, label_column, text_columns, tokenize
from pipeline.tasks.task import Measure, Scores, Setting, Task, first

_SCORE_COLUMNS = ("score", "similarity", "similarity_score", "label")


def pre_process(rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
    columns = text_columns(rows, setting)
    scores = label_column(rows[0], setting, _SCORE_COLUMNS, lambda v: isinstance(v, int | float))
    for number, row in enumerate(rows):
        scored = scores and len(columns) == 2 and row[scores] is not None and row[scores] != -1
        label = {"pair": number, "score": float(row[scores])} if scored else None
        for name in columns:
            yield tokenize(tokenizer, setting, as_text(row[name])), label


def keep(outputs: Arrays, batch: Batch) -> Arrays:
    """The model's own sentence vector, or else the mean of its real tokens."""
    vectors = outputs.get("sentence_embedding", first(outputs))
    if vectors.ndim == 3:
        mask = batch.arrays.get(MASK, np.ones(vectors.shape[:2]))
        vectors = zero_padding(vectors, mask).sum(axis=1) / mask.sum(axis=1, keepdims=True).clip(1)
    return {"embedding": vectors}


def score(batches: Iterable[Batch], model: Signature) -> Scores:
    from scipy.stats import spearmanr

    pairs = defaultdict(list)
    for batch in batches:
        for vector, label in zip(first(batch.arrays), batch.labels, strict=True):
            if label is not None:
                unit = vector / max(float(np.linalg.norm(vector)), 1e-30)
                pairs[label["pair"], label["score"]].append(unit)
    # A pair loses a text when calibration holds the same one.
    whole = {key: both[0] @ both[1] for key, both in pairs.items() if len(both) == 2}
    cosines, truth = np.array(list(whole.values())), np.array([score for _, score in whole])
    if len(set(truth)) < 2:
        return Scores()
    spearman = Measure(lambda c: spearmanr(cosines[c], truth[c])[0], len(truth), is_smooth=True)
    return Scores(None, {"spearman": spearman}, (cosines, truth))


TASK = Task("spearman", pre_process, score, keep, label_type=dict)
