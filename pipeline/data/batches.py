"""Checking what hooks produce, and grouping samples into batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.data.store import Batch, Store
from pipeline.errors import PipelineError
from pipeline.fingerprint import digest
from pipeline.signature import Signature, batch_size


@dataclass(frozen=True)
class Data:
    """A re-iterable stream of batches."""

    store: Store
    group: int = 1
    """How many stored batches of equal shape are joined into one."""

    @property
    def fingerprint(self) -> str:
        return digest([self.store.fingerprint, self.group])

    @property
    def sample_count(self) -> int:
        return len(self.store.labels)

    @property
    def batch_count(self) -> int:
        return -(-len(self.store) // self.group)

    def __iter__(self) -> Iterator[Batch]:
        pending: list[Batch] = []
        for batch in self.store:
            if pending and (len(pending) == self.group or _shapes(batch) != _shapes(pending[0])):
                yield _join(pending)
                pending = []
            pending.append(batch)
        if pending:
            yield _join(pending)


def _shapes(batch: Batch) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in batch.arrays.values()]


def _join(batches: list[Batch]) -> Batch:
    arrays = {name: np.concatenate([b.arrays[name] for b in batches]) for name in batches[0].arrays}
    return Batch(arrays, [label for batch in batches for label in batch.labels])


class Samples(Sequence[Any]):
    """Stored samples as the ``(inputs, label)`` pairs that a dataloader hook takes."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        sample = self._store[index]
        # torch's DataLoader cannot collate None.
        label = -1 if sample.labels[0] is None else sample.labels[0]
        return {name: array[0] for name, array in sample.arrays.items()}, label


def checked(items: Iterable[Any], model: Signature, hook: str, batched: bool) -> Iterator[Batch]:
    """Turn a hook's ``(inputs, label)`` items into batches, or say what is wrong with one."""
    unit, number = "batch" if batched else "sample", -1
    for number, item in enumerate(items):
        try:
            yield _batch(item, model, batched)
        except (PipelineError, ValueError, TypeError) as error:
            raise PipelineError(f"{hook}, {unit} {number}: {error}") from error
    if number < 0:
        raise PipelineError(f"{hook} produced no samples")


def _batch(item: Any, model: Signature, batched: bool) -> Batch:
    if isinstance(item, Mapping):
        item = (item, item.get("label"))
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise PipelineError(f"expected (inputs dict, label), got {type(item).__name__}")
    inputs, label = item
    if not isinstance(inputs, Mapping):
        inputs = {model.inputs[0].name: inputs}
    arrays = model.conform(inputs, batched)
    size = batch_size(arrays)
    labels = [None] * size if label is None else np.asarray(label).reshape(-1).tolist()
    if len(labels) != size:
        raise PipelineError(f"got {len(labels)} labels for {size} samples")
    return Batch(arrays, [_class_index(label) for label in labels])


def _class_index(label: Any) -> int | None:
    if label is None or label == -1:
        return None
    if not isinstance(label, int | float) or label < 0 or label % 1:
        raise PipelineError(f"a label must be a class index or None, not {label!r}")
    return int(label)
