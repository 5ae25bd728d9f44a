"""A detector's queries are a set, and those that find nothing hold numbers that mean nothing.

In DETR, one query in a hundred has most of the boxes' error, and hardly any of those finds an
object. RT-DETR's change places. So each query that finds something is held against its nearest.
"""

import numpy as np
from scipy.spatial.distance import cdist

from pipeline_runtime.batching import BOXES, LOGITS, Arrays
from pipeline_runtime.predictors.heads import Queries

_FINDS = 0.3


def paired_queries(expected: Arrays, actual: Arrays) -> Arrays:
    """``actual``, with a row for each such query of ``expected``. Other models' stay as it is."""
    shapes = [
        np.shape(side.get(name, ())) for side in (expected, actual) for name in (LOGITS, BOXES)
    ]
    if len(shapes[0]) != 3 or shapes[1] != (*shapes[0][:2], 4) or shapes[:2] != shapes[2:]:
        return actual
    head, images, queries = Queries.guessed(expected[LOGITS]), list[int](), list[int]()
    for image in range(shapes[0][0]):
        old, new = (
            np.nan_to_num(np.c_[side[BOXES][image], head.chances(side[LOGITS][image])])
            for side in (expected, actual)
        )
        scores = old[:, 4:].max(axis=1)
        found = old[scores >= min(_FINDS, scores.max())]
        queries += cdist(found, new, "cityblock").argmin(axis=1).tolist()
        images += [image] * len(found)
    return actual | {name: actual[name][images, queries] for name in (LOGITS, BOXES)}
