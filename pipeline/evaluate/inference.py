"""Running a model on batches of samples."""

import functools
from collections.abc import Iterator

import numpy as np

from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.stored_outputs import stored_form
from pipeline_runtime.batching import Batch, first
from pipeline_runtime.errors import noting
from pipeline_runtime.runners import Runnable, run_batch


def run_over_data(model: Runnable, scorer: Scorer) -> Iterator[Batch]:
    done = 0
    for batch in scorer.data:
        with noting(functools.partial(scorer.batch_name, done, len(batch.labels))):
            outputs = run_batch(model, batch, scorer.model)
        yield Batch(scorer.to_store(outputs, batch), [None] * len(batch.labels))
        done += len(batch.labels)


def counted_outputs(model: Runnable, scorer: Scorer) -> Iterator[np.ndarray]:
    """Yield for each batch the array that fidelity is measured on, before any post-process."""
    for batch in scorer.data:
        yield first(stored_form(scorer.task, run_batch(model, batch, scorer.model), batch))
