"""The range of shapes that a model's inputs take, for a provider that compiles for one."""

from collections.abc import Sequence

import numpy as np

from pipeline.evaluate.runners import runner_of
from pipeline.runner.inputs import Inputs
from pipeline.targets.base import Shapes


def shape_range(
    inputs: Inputs, batch_sizes: Sequence[int], max_length: int | None
) -> tuple[Shapes, Shapes, Shapes]:
    """Return the smallest, usual and largest shapes of the inputs that have a dynamic axis."""
    least, usual, most = Shapes(), Shapes(), Shapes()
    data = inputs.evaluation.data
    seen = list(data.store.shapes())
    for spec in inputs.signature.inputs if runner_of(inputs.signature).takes_one_call else ():
        is_free = np.array([isinstance(axis, str) for axis in spec.shape])
        sizes = np.array([shapes[spec.name] for shapes in seen if spec.name in shapes])
        if not is_free.any() or sizes.shape[1:] != is_free.shape:
            continue
        middle, largest = np.median(sizes, axis=0).astype(int), sizes.max(axis=0)
        largest[1:] = np.maximum(largest[1:], (max_length or 0) * is_free[1:])
        if is_free[0] and spec.batch_axis == 0:
            middle[0], largest[0] = batch_sizes[0], max(largest[0] * data.group, *batch_sizes)
        for found, shape in (
            (least, np.where(is_free, 1, middle)),
            (usual, middle),
            (most, largest),
        ):
            found[spec.name] = tuple(shape.tolist())
    return least, usual, most
