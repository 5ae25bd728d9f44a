"""Empirical bias correction: ``y -= mean(y - float y)``, on each row of scores or embedding.

Part of the rounding error is the same for every sample, such as that of a first token's embedding.
Where the outputs vary little, it is most of the harm, and no layer need go to float for it.
"""

import dataclasses
from collections import defaultdict
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from pipeline.data.batches import Data
from pipeline.graph.edit import Builder, is_op, operand, produced_by, replace
from pipeline.graph.probe import fixed_batch, open_session
from pipeline.graph.roles import is_normalization
from pipeline.sessions import calibrating
from pipeline_runtime.batching import batch_size, repeat_to

# A shift after one of these would leave its range, so the shift goes before it.
_SQUASHES = ("Softmax", "LogSoftmax", "Sigmoid", "Tanh", "LpNormalization", "ArgMax", "Identity")
_MOVES = ("Reshape", "Flatten", "Squeeze", "Gather", "Slice")
_AFFINE = ("MatMul", "Gemm", "LayerNormalization")
_SAMPLES = 32

Place = tuple[str, ...]
"""An output's name, and the operators from there back to a value. Quantizing renames values."""


class Offsets:
    def __init__(self, model: ir.Model, data: Data) -> None:
        """Record the mean outputs of the float model."""
        self._data = dataclasses.replace(data, group=1).head(_SAMPLES)
        values = {place: x for place, x in _before_squashes(model).items() if _is_affine(x)}
        self._expected = self._means(model, values)

    def remove(self, model: ir.Model) -> bool:
        """Subtract the quantized model's offsets, and return whether any output could have one."""
        values = {at: x for at, x in _before_squashes(model).items() if at in self._expected}
        means = self._means(model, values)
        for place, mean in means.items():
            old, offset = values[place], (mean - self._expected[place]).astype(np.float32)
            offset[~np.isfinite(offset)] = 0
            # The runtime would join an Add and its MatMul into a Gemm that runs in float.
            node = ir.node("Sub", [old, Builder(old.producer()).constant(offset, "offset")])
            model.graph.insert_after(cast(ir.Node, old.producer()), node)
            replace(old, node.outputs[0], except_for=[(node, 0)])
        return bool(means)

    def _means(self, model: ir.Model, values: dict[Place, ir.Value]) -> dict[Place, np.ndarray]:
        """Return the mean of each value that holds a number, or a row of one length, per sample."""
        if not values:
            return {}
        session = open_session(model, list(values.values()), True, calibrating())
        rows, fixed = defaultdict[Place, list[Any]](list), fixed_batch(model)
        for batch in self._data:
            size = fixed or batch_size(batch.arrays)
            results = session.run(repeat_to(batch.arrays, size))
            for place, value in values.items():
                x = results[str(value.name)]
                is_rows = x.dtype == np.float32 and x.ndim in (1, 2) and len(x) == size
                rows[place].append(x if is_rows else None)
        return {
            place: np.concatenate(runs).mean(0, np.float64, keepdims=True)
            for place, runs in rows.items()
            if all(x is not None and x.shape[1:] == runs[0].shape[1:] for x in runs)
        }


def _before_squashes(model: ir.Model) -> dict[Place, ir.Value]:
    """Return the value behind each output, before any softmax or the like. Each comes once."""
    places: dict[ir.Value, Place] = {}
    for value in model.graph.outputs:
        place: Place = (str(value.name),)
        while (node := value.producer()) and (is_op(node, *_SQUASHES) or is_normalization(node)):
            place += () if is_op(node, "Identity") else (node.op_type,)
            value = operand(node, 0)
        places.setdefault(value, place)
    return {place: value for value, place in places.items()}


def _is_affine(value: ir.Value | None) -> bool:
    if node := produced_by(value, "Add"):
        return any(map(_is_affine, node.inputs))
    if node := produced_by(value, *_MOVES):
        return _is_affine(node.inputs[0])
    return produced_by(value, *_AFFINE) is not None
