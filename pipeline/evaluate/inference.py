"""Running a model on batches of samples."""

import functools
from collections.abc import Iterator, Sequence
from typing import Protocol
from zlib import crc32

import numpy as np

from pipeline.core.batching import Arrays, repeat_to
from pipeline.core.signature import Signature
from pipeline.data.store import Batch
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.stored_outputs import stored_form
from pipeline.hooks.faults import noting
from pipeline.tasks.scores import first


class Runnable(Protocol):
    def run(self, inputs: Arrays) -> Arrays: ...


def run_over_data(model: Runnable, scorer: Scorer) -> Iterator[Batch]:
    done = 0
    for batch in scorer.data:
        with noting(functools.partial(scorer.batch_name, done, len(batch.labels))):
            outputs = run_batch(model, batch, scorer.model)
        yield Batch(scorer.to_store(outputs, batch), [None] * len(batch.labels))
        done += len(batch.labels)


def counted_outputs(model: Runnable, scorer: Scorer) -> Iterator[np.ndarray]:
    """Batch by batch, the array on which fidelity is measured, before any post-process hook."""
    for batch in scorer.data:
        yield first(stored_form(scorer.task, run_batch(model, batch, scorer.model), batch))


def run_batch(model: Runnable, batch: Batch, signature: Signature) -> Arrays:
    size = len(batch.labels)
    padded = max(size, signature.fixed_batch or 0)
    outputs = model.run(repeat_to(batch.arrays, padded))
    outputs = {name: _as_numbers(x, signature.class_names or ()) for name, x in outputs.items()}
    return {k: v[:size] if v.shape[:1] == (padded,) else v for k, v in outputs.items()}


def _as_numbers(output: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """A text by the class that it names, or else by its checksum."""
    if output.dtype != object:
        return output
    numbers = [classes.index(x) if x in classes else crc32(x.encode()) for x in output.flat]
    return np.array(numbers, np.int64).reshape(output.shape)
