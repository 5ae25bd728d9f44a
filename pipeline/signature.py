"""What a model takes and what its classes are called."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from pipeline.errors import PipelineError, listing

Arrays = dict[str, np.ndarray]


class InputSpec(BaseModel, frozen=True):
    name: str
    dtype: str
    shape: tuple[int | str, ...]
    """A string names a dynamic axis."""


class Signature(BaseModel, frozen=True):
    inputs: tuple[InputSpec, ...]
    class_count: int | None = None
    class_names: tuple[str, ...] | None = None

    @property
    def fixed_batch(self) -> int | None:
        return next((s.shape[0] for s in self.inputs if s.shape and type(s.shape[0]) is int), None)

    def conform(self, inputs: Mapping[str, Any], batched: bool) -> Arrays:
        """Keep the model's inputs, in its types. A single sample gains a batch axis."""
        return {spec.name: _conform(spec, inputs, batched) for spec in self.inputs}


def _conform(spec: InputSpec, inputs: Mapping[str, Any], batched: bool) -> np.ndarray:
    if spec.name not in inputs:
        raise PipelineError(f"the model needs the input {spec.name!r}, but got {listing(inputs)}")
    array = np.asarray(inputs[spec.name])
    kind = np.dtype(spec.dtype).kind
    if array.dtype.kind not in "biuf" or (kind != "f" and (array % 1 != 0).any()):
        raise PipelineError(f"input {spec.name!r} is {array.dtype}; the model takes {spec.dtype}")
    given = array.shape
    # Processors return one sample as a batch of one.
    if not batched and not (array.ndim == len(spec.shape) and given[:1] == (1,)):
        array = array[np.newaxis]
    if not _fits(array.shape[1:], spec.shape[1:]):
        wanted = spec.shape if batched else spec.shape[1:]
        raise PipelineError(
            f"input {spec.name!r} has shape {list(given)}; the model takes {list(wanted)}"
        )
    return np.ascontiguousarray(array, dtype=spec.dtype)


def _fits(shape: Sequence[int], wanted: Sequence[int | str]) -> bool:
    return len(shape) == len(wanted) and all(
        isinstance(axis, str) or axis == size for size, axis in zip(shape, wanted, strict=True)
    )


def batch_size(batch: Arrays) -> int:
    return len(next(iter(batch.values())))


def repeat_to(batch: Arrays, size: int) -> Arrays:
    """The batch, cut or repeated to ``size`` samples."""
    return {name: array[np.arange(size) % len(array)] for name, array in batch.items()}
