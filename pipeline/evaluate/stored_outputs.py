"""Keeping every output of a model, and reading two models' side by side."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice, repeat
from typing import Any

import numpy as np

from pipeline.data.batches import Data
from pipeline.data.store import Store
from pipeline.evaluate.output_error import OutputRows
from pipeline.tasks.base import Task
from pipeline.tasks.pixels import some_pixels
from pipeline_runtime.batching import MASK, Arrays, Batch, first
from pipeline_runtime.signature import Signature, TensorSpec

_WHOLE = "whole/"
# Measuring a batch takes about ten float64 copies of it.
_JOINED_VALUES = 2**14
_LEAST_MASK = -1e4


def has_rows(shape: tuple[int, ...], samples: int) -> bool:
    """Tell whether an output has something for each sample on axis 0, as a task needs."""
    return shape[:1] == (samples,) and 0 not in shape


def stored_form(task: Task, outputs: Arrays, batch: Batch) -> Arrays:
    """Return what the task keeps, and then the outputs that it leaves out or reshapes."""
    is_kept = has_rows(first(outputs).shape, len(batch.labels))
    kept = task.reduced(task.keep(outputs, batch), batch) if is_kept else {}
    mask, outputs = batch.arrays.get(MASK), {n: task.thinned(x, batch) for n, x in outputs.items()}
    others = {n: x for n, x in outputs.items() if n not in kept or kept[n].shape != x.shape}
    return kept | {_WHOLE + n: _some_tokens(x, mask, task.stored_values) for n, x in others.items()}


def _some_tokens(output: np.ndarray, mask: np.ndarray | None, most: int) -> np.ndarray:
    """Keep evenly spaced tokens where all would take gigabytes. NaN in any other still shows."""
    if mask is None or output.ndim != 3 or output.shape[:2] != mask.shape:
        return output
    count = max(most // (output.shape[2] or 1), 2)
    if output.shape[1] <= count:
        return output
    samples = []
    for tokens, is_real in zip(output, mask != 0, strict=True):
        real = tokens[is_real] if is_real.any() else tokens
        samples.append(real[np.linspace(0, len(real) - 1, count).round().astype(int)])
        if not np.isfinite(real).all():
            samples[-1][0] = real[np.isfinite(real).all(axis=1).argmin()]
    return np.stack(samples)


class StoredOutput:
    """One output of fp32 and of another model, on the same data."""

    def __init__(
        self, spec: TensorSpec, stores: tuple[Store, Store], data: Data, model: Signature
    ) -> None:
        self.spec, self._stores, self._data = spec, stores, data
        self.expected_shapes, self.actual_shapes = (
            [self._among(batch) for batch in store.shapes()] for store in stores
        )
        shapes = [shape for shape in self.expected_shapes if shape is not None]
        self.obstacle = self._obstacle()
        """Why the two cannot be compared."""
        # A Squeeze without axes drops one that happens to be 1 long.
        self._is_flattened = len(set(map(len, shapes))) > 1
        self._is_batched = not self._is_flattened and all(
            shape[:1] == (size,) for shape, size in zip(shapes, stores[0].sizes, strict=False)
        )
        shapes = [(math.prod(shape),) for shape in shapes] if self._is_flattened else shapes
        shapes = [shape if self._is_batched else (1, *shape) for shape in shapes]
        axes = zip(*(shape[1:] for shape in shapes), strict=False)
        self._varying = [axis for axis, lengths in enumerate(axes, 1) if len(set(lengths)) > 1]
        self._is_per_pixel = spec.role == "pixel_scores"
        self._varying = [1] if self._is_per_pixel else self._varying
        mask = next((s for s in model.inputs if s.name == MASK and len(s.shape) == 2), None)
        # A row of scores may happen to be as long as the texts are.
        is_row = len(spec.shape) == 2 and type(spec.shape[1]) is int and spec.role != "token_scores"
        self._is_per_token = bool(mask) and not is_row and len(next(iter(shapes), ())) > 1
        # These two are known once it has been read.
        self.has_values = False
        self.broken = 0
        """The samples in which the models differ in what is NaN, infinite or masked."""

    @property
    def lacks_pairs(self) -> bool:
        """Tell whether it relates the samples of a batch to each other, and no batch held two."""
        batch_axes = sum("batch" in str(axis).lower() for axis in self.spec.shape)
        return batch_axes > 1 and max(self._stores[0].sizes) == 1

    def _among(self, stored: Mapping[str, Any]) -> Any:
        return stored.get(_WHOLE + self.spec.name, stored.get(self.spec.name))

    def _obstacle(self) -> str | None:
        expected, actual = self.expected_shapes, self.actual_shapes
        if None in (*expected, *actual):
            return "one of the two models lacks it"
        if changed := sum(a != b for a, b in zip(expected, actual, strict=True)):
            return (
                f"its shape is not always fp32's, and differs in {changed} of {len(actual)} calls"
            )
        return None if any(map(math.prod, expected)) else "it is empty on every sample"

    def pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield both models' output of each call, unchanged."""
        for expected, actual in zip(*self._stores, strict=True):
            yield self._among(expected.arrays), self._among(actual.arrays)

    def batches(self, may_join: bool = True) -> Iterator[OutputRows]:
        """Yield both outputs as finite rows, with the axes whose length varies joined into one.

        Calls that gave nothing are left out.
        """
        self.broken = 0
        masks = (batch.arrays[MASK] for batch in self._data) if self._is_per_token else repeat(None)
        calls = (
            (*pair, mask) for pair, mask in zip(self.pairs(), masks, strict=False) if pair[0].size
        )
        may_join &= self._is_batched and not self._is_per_token
        for expected, actual, mask in _joined(calls) if may_join else calls:
            # A post-process hook has it stored whole.
            if self._is_per_pixel and expected.ndim == 4:
                expected, actual = some_pixels(expected), some_pixels(actual)
            if self._is_flattened:
                expected, actual = expected.ravel(), actual.ravel()
            if not self._is_batched:
                expected, actual = expected[np.newaxis], actual[np.newaxis]
            yield self._rows(expected, actual, mask)

    def _rows(
        self, expected: np.ndarray, actual: np.ndarray, mask: np.ndarray | None
    ) -> OutputRows:
        varying = sorted({*self._varying, *([1] if self._is_per_token else [])})
        real = np.ones((len(expected), *(expected.shape[axis] for axis in varying)), bool)
        if mask is not None and mask.shape == expected.shape[:2]:
            real &= np.expand_dims(mask != 0, tuple(range(2, real.ndim)))
        channels = [n for axis, n in enumerate(expected.shape) if axis and axis not in varying]
        shape = len(real), math.prod(real.shape[1:])
        before, after = (
            np.moveaxis(x, varying, range(1, len(varying) + 1)).reshape(*shape, *channels or [1])
            for x in (expected.astype(np.float64), actual.astype(np.float64))
        )
        real = real.reshape(shape)
        is_real = np.expand_dims(real, tuple(range(2, before.ndim)))
        is_masked = _is_mask(before, self.spec.role == "values")
        is_used = np.isfinite(before) & ~is_masked & is_real
        is_kept = np.where(is_masked, after < _LEAST_MASK / 2, np.isnan(before) | (after == before))
        is_sound = np.where(is_used, np.isfinite(after), is_kept | ~is_real)
        self.broken += int((~is_sound).any(axis=tuple(range(1, before.ndim))).sum())
        self.has_values |= bool(is_used.any())
        is_used &= is_sound
        return OutputRows(_filled(before, is_used), _filled(after, is_used), real)


def _is_mask(values: np.ndarray, are_quantities: bool) -> np.ndarray:
    """Find the values that stand for minus infinity, which would swamp an output's variation."""
    is_mask = values <= (-1e30 if are_quantities else -1e8)
    for usual in () if are_quantities else (_LEAST_MASK, -65504, -1e5, -1e6, -1e7):
        is_mask |= np.abs(values - usual) < 100
    return is_mask


def _filled(values: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Fill the unused values with their row's mean, which adds no error and no offset."""
    if is_used.all():
        return values
    values = np.where(is_used, values, 0)
    means = values.sum(axis=-1, keepdims=True) / is_used.sum(axis=-1, keepdims=True).clip(1)
    return np.where(is_used, values, means)


def _joined(pairs: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    """Join calls into larger batches, since single samples cost more in overhead than in work."""
    for _, group in groupby(pairs, lambda pair: pair[0].shape[1:]):
        run = iter(group)
        for head in run:
            some = [head, *islice(run, _JOINED_VALUES // (head[0].size or 1))]
            yield (
                (*(np.concatenate([p[side] for p in some]) for side in (0, 1)), None)
                if some[1:]
                else head
            )
