"""Counting each evaluation sample once: a copy is no further evidence."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.core.batching import join, sample_at, unpadded
from pipeline.data.store import Batch, Store, arrays_digest


def first_of_each(store: Store, case_field: str | None) -> Store:
    """Where several samples get one prediction, a copy has to repeat them all."""
    digests = store.digests
    cases: dict[Any, list[int]] = defaultdict(list)
    for index, label in enumerate(store.labels):
        cases[(label[case_field],) if case_field and label else index].append(index)
    firsts = {tuple(digests[i] for i in case): case for case in reversed(cases.values())}
    return store.part(sorted(index for case in firsts.values() for index in case))


def without_copies(batches: Iterable[Batch]) -> Iterator[Batch]:
    """For a dataloader hook's batches, which may repeat samples by themselves."""
    seen = set()
    for batch in batches:
        fresh = []
        for index in range(len(batch.labels)):
            if (content := arrays_digest(unpadded(sample_at(batch.arrays, index)))) not in seen:
                seen.add(content)
                fresh.append(index)
        if len(fresh) == len(batch.labels):
            yield batch
        elif fresh:
            arrays = join([sample_at(batch.arrays, index) for index in fresh])
            yield Batch(arrays, [batch.labels[index] for index in fresh])
