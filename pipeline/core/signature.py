"""What a model takes, what it is for, and what its classes are called."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from pipeline.core.batching import Arrays, jagged_pairs
from pipeline.core.errors import PipelineError, listing

DEFAULT_TASK = "tensors"
"""For a model that no other task recognizes."""

OutputRole = Literal[
    "class_scores",
    "label_scores",
    "probabilities",
    "label",
    "ranking",
    "values",
    "embedding",
    "token_scores",
    "boxes",
    "unknown",
]
Role = Literal["image"] | OutputRole
"""What a tensor's numbers mean."""


OutputKind = Literal["label", "number", "multi_label", "other"]
"""What the config or the shape says of a sample's output, before anything has run."""


class TensorSpec(BaseModel, frozen=True):
    name: str
    dtype: str
    shape: tuple[int | str, ...]
    """A string names a dynamic axis."""
    role: Role = "unknown"
    padding: int = 0
    id_limits: tuple[int, ...] = ()
    """Where known, the rows of the table that its ids index; one for each jagged feature."""


class Signature(BaseModel, frozen=True):
    inputs: tuple[TensorSpec, ...]
    task: str = DEFAULT_TASK
    class_count: int | None = None
    class_names: tuple[str, ...] | None = None
    first_output: OutputKind = "other"
    outputs: tuple[TensorSpec, ...] = ()
    """With their roles. Known only once the model has been exported."""

    @property
    def names(self) -> list[str]:
        return [spec.name for spec in self.inputs]

    @property
    def has_classes(self) -> bool:
        return (self.class_count or 0) > 1 or self.first_output == "label"

    @property
    def dense_inputs(self) -> list[TensorSpec]:
        jagged = {name for pair in jagged_pairs(self.names).items() for name in pair}
        return [spec for spec in self.inputs if spec.name not in jagged]

    @property
    def fixed_batch(self) -> int | None:
        return next((s.shape[0] for s in self.dense_inputs if type(s.shape[0]) is int), None)

    def conform(self, inputs: Mapping[str, Any], batched: bool) -> Arrays:
        """Keep the model's inputs, in its types. A single sample gains a batch axis."""
        arrays = {spec.name: _typed(spec, inputs) for spec in self.inputs}
        dense = self.dense_inputs
        for spec in dense:
            arrays[spec.name] = _shaped(spec, arrays[spec.name], batched)
        sizes = {
            s.name: len(arrays[s.name]) for s in dense if s.shape[0] == dense[0].shape[0] != "any"
        }
        if len(set(sizes.values())) > 1 or 0 in sizes.values():
            raise PipelineError(f"expected one or more samples, as many in each input, not {sizes}")
        for values, lengths in jagged_pairs(arrays).items():
            features = int(self.inputs[self.names.index(lengths)].shape[0])
            arrays[lengths] = arrays[lengths].reshape(features, -1 if batched else 1)
            if arrays[values].shape != (arrays[lengths].sum(),):
                raise PipelineError(f"input {lengths!r} must add up to the length of {values!r}")
        return arrays


def _typed(spec: TensorSpec, inputs: Mapping[str, Any]) -> np.ndarray:
    if spec.name not in inputs:
        raise PipelineError(f"the model needs the input {spec.name!r}, but got {listing(inputs)}")
    array, dtype = np.asarray(inputs[spec.name]), np.dtype(spec.dtype)
    if array.dtype.kind not in "biuf":
        given = type(inputs[spec.name]).__name__
        raise PipelineError(
            f"input {spec.name!r} is a {given}, not numbers; the model takes {dtype}"
        )
    with np.errstate(all="ignore"):
        typed = np.array(array, dtype=dtype, order="C", copy=None)
        is_lossy = dtype.kind != "f" and (array % 1 if dtype.kind == "b" else typed != array).any()
    if is_lossy:
        raise PipelineError(
            f"input {spec.name!r} is {array.dtype} and does not fit the model's {dtype}"
        )
    return typed


def _shaped(spec: TensorSpec, array: np.ndarray, batched: bool) -> np.ndarray:
    given = array.shape
    # Processors return one sample as a batch of one.
    if not batched and not (array.ndim == len(spec.shape) and given[:1] == (1,)):
        array = array[np.newaxis]
    if not _fits(array.shape[1:], spec.shape[1:]):
        wanted = spec.shape if batched else spec.shape[1:]
        raise PipelineError(
            f"input {spec.name!r} has shape {list(given)}; the model takes {list(wanted)}"
        )
    return array


def _fits(shape: Sequence[int], wanted: Sequence[int | str]) -> bool:
    return len(shape) == len(wanted) and all(
        isinstance(axis, str) or axis == size for size, axis in zip(shape, wanted, strict=True)
    )
