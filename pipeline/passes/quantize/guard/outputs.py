"""The forms in which the guard compares a decoder's outputs, and a detector's.

A decoder is judged by its next tokens, at many positions, and not by its cache. Most of its logits
mean nothing, so the roots of its probabilities are compared, whose squared error is half the KL.

A detector's queries are a set, and those that find nothing hold numbers that mean nothing. In DETR,
one query in a hundred has most of the boxes' error, and hardly any of those finds an object.
RT-DETR's change places. So each query that finds something is held against its nearest.
"""

import numpy as np
import onnx_ir as ir
from scipy.spatial.distance import cdist

from pipeline.graph.edit import (
    Builder,
    ints,
    operand,
    produced_by,
    replace,
)
from pipeline.graph.files import tidy
from pipeline.graph.last_token import takes_last_token
from pipeline.passes.quantize.blocks import is_decoder
from pipeline_runtime.batching import BOXES, LOGITS, Arrays
from pipeline_runtime.predictors.heads import Queries

_STRIDE = 4
_FINDS = 0.3


def with_sqrt_probabilities(model: ir.Model) -> ir.Model:
    """Return a copy of a decoder that gives the roots of its next tokens' probabilities.

    Any other model is returned as it is.
    """
    if not is_decoder(model.graph):
        return model
    model = model.clone()
    graph = model.graph
    for node in [node for node in graph if takes_last_token(node)]:
        window = ints(-1), ints(0), ints(1), ints(-_STRIDE)
        replace(node.outputs[0], Builder(node).op("Slice", operand(node, 0), *window))
    for value in (value for node in graph for value in node.outputs):
        value.shape = None
    graph.append(chances := ir.node("Softmax", [graph.outputs[0]]))
    graph.append(roots := ir.node("Sqrt", chances.outputs, outputs=[ir.val("roots")]))
    # Attention cannot read a cache without writing one, so those stay in use.
    caches = [value for value in graph.outputs if produced_by(value, "Attention")]
    graph.extend(shapes := [ir.node("Shape", [value], {"end": 0}) for value in caches])
    graph.outputs.clear()
    graph.outputs.extend(node.outputs[0] for node in (roots, *shapes))
    tidy(model)
    return model


def paired_queries(expected: Arrays, actual: Arrays) -> Arrays:
    """Keep the query of ``actual`` that is nearest to each expected one that finds something.

    The outputs of a model that is no detector are returned as they are.
    """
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
