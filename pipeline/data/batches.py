"""Grouping stored samples into batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from math import prod
from typing import Any

import numpy as np

from pipeline.core.fingerprint import digest
from pipeline.data.origins import read_origins
from pipeline.data.store import Store, StoredArray
from pipeline_runtime.batching import (
    Arrays,
    Batch,
    batch_size,
    can_join,
    jagged_pairs,
    join,
    repeat_to,
)

_BATCHES_TO_TIME = 32
_VARIED_SAMPLES, _VARIED_BATCHES = 200, 8
_LARGE_SAMPLE = 3 * 640**2
SHARD_SAMPLES = 64


@dataclass(frozen=True)
class Data:
    """A re-iterable stream of batches."""

    store: Store
    group: int = 1
    """How many stored batches are joined into one, where their shapes allow it."""
    padding: Mapping[str, int] | None = None
    maker: str = "the source"
    """The hook or the file that the samples come from."""
    beside: Mapping[str, "Data"] = field(default_factory=dict)
    """What the model's other graphs are fed, under names that its runner gives."""

    @property
    def fingerprint(self) -> str:
        others = (data.fingerprint for data in self.beside.values())
        return digest([self.store.fingerprint, self.group, self.padding, *others])

    @property
    def sample_count(self) -> int:
        return len(self.store.labels)

    @property
    def batch_count(self) -> int:
        return -(-len(self.store) // self.group)

    @property
    def has_large_samples(self) -> bool:
        """Tell whether any sample is larger than a colour image of 640×640."""
        shapes = (shape for batch in self.store.shapes() for shape in batch.values())
        return any(prod(shape[1:]) > _LARGE_SAMPLE for shape in shapes)

    def __iter__(self) -> Iterator[Batch]:
        return (batch for shard in self.shards() for batch in shard._batches())

    def shards(self) -> list["Data"]:
        """Split the data into runs of whole batches, the unit of cached outputs and shared work."""
        per_batch = self.group * len(self.store.part(slice(1)).labels)
        size = self.group * -(-SHARD_SAMPLES // max(per_batch, 1))
        starts = range(0, len(self.store), size)
        return [replace(self, store=self.store.part(slice(at, at + size))) for at in starts]

    def _batches(self) -> Iterator[Batch]:
        pending: list[Batch] = []
        for batch in self.store:
            full = len(pending) == self.group
            if pending and (full or not can_join(pending[0].arrays, batch.arrays)):
                yield self._joined(pending)
                pending = []
            pending.append(batch)
        if pending:
            yield self._joined(pending)

    def _joined(self, batches: list[Batch]) -> Batch:
        arrays = join([batch.arrays for batch in batches], self.padding)
        return Batch(arrays, [label for batch in batches for label in batch.labels])

    def name_of(self, sample: int) -> str:
        """Name a sample for a message, by the number that it had when it was made."""
        folder, number = self.store.locate(sample)
        origin = next(islice(read_origins(folder), number, None), None)
        unit = "sample" if len(self.store) == self.sample_count else "batch"
        caption = f", {origin.caption!r:.80}," if origin and origin.caption else ""
        return f"{unit} {number}{caption} from {self.maker}"

    def head(self, count: int) -> "Data":
        """Return the whole batches that hold the first ``count`` samples."""
        stored, taken = 0, 0
        for batch in self:
            taken += len(batch.labels)
            stored += len(batch.labels) if self.group > 1 else 1
            if taken >= count:
                break
        return replace(self, store=self.store.part(slice(stored)))

    def batches_to_time(self, size: int, varies_in_work: bool = False) -> list[Arrays]:
        """Return real batches of exactly this size: several, if content affects their cost.

        For a model that varies in work, they are enough to measure its mean time.
        """
        batches = (batch.arrays for batch in replace(self, group=size))
        first = next(batches)
        varies = any(array.dtype.kind == "i" for array in first.values())
        varies |= len({str(shapes) for shapes in self.store.shapes()}) > 1
        count = _BATCHES_TO_TIME if varies else 1
        count = max(_VARIED_SAMPLES // size, _VARIED_BATCHES) if varies_in_work else count
        chosen = [first, *islice(batches, count - 1)]
        return [b for b in chosen if batch_size(b) == size] or [repeat_to(first, size)]


class SamplePairs(Sequence[Any]):
    """Presents stored samples as the ``(inputs, label)`` pairs that a dataloader hook takes."""

    def __init__(self, store: Store | Sequence[Batch], no_label: float) -> None:
        self._store, self._no_label = store, no_label

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        sample = self._store[index]
        label = self._no_label if sample.labels[0] is None else sample.labels[0]
        label = np.asarray(label) if isinstance(label, StoredArray) else label
        jagged = jagged_pairs(sample.arrays)
        inputs = {
            name: array if name in jagged else array[0] for name, array in sample.arrays.items()
        }
        return inputs | {name: sample.arrays[name][:, 0] for name in jagged.values()}, label
