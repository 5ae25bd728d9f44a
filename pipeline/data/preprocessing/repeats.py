"""Counting each evaluation sample once: a copy is no further evidence."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.data.store import Store, arrays_digest
from pipeline_runtime.batching import Batch, join, sample_at, unpadded


def first_of_each(store: Store, rule: LabelRule) -> Store:
    """Where several samples get one prediction, a copy has to repeat them all."""
    digests, labels, field, documents = store.digests, store.labels, rule.case_field, []
    cases: dict[Any, list[int]] = defaultdict(list)
    for index, label in enumerate(labels):
        if rule.is_document(label):
            documents.append(index)
        else:
            cases[(label[field],) if field and isinstance(label, dict) else index].append(index)

    def content(case: list[int]) -> tuple[str, ...]:
        """One query with other judgements is another case."""
        label = labels[case[0]] if rule.has_corpus else None
        return str(label and label | {field: None}), *(digests[index] for index in case)

    firsts = {content(case): case for case in reversed(cases.values())}
    return store.part(sorted(chain(documents, *firsts.values())))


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
