"""Running a model on batches of samples."""

import functools
from collections.abc import Iterator
from typing import Any, Protocol
from zlib import crc32

import numpy as np

from pipeline.core.batching import Arrays, repeat_to
from pipeline.core.errors import PipelineError
from pipeline.core.signature import Signature
from pipeline.data.store import Batch
from pipeline.evaluate.metrics import Scorer
from pipeline.hooks.faults import noting
from pipeline.tasks.scores import first


class Runnable(Protocol):
    def run(self, inputs: Arrays) -> Arrays: ...


def run_over_data(model: Runnable, scorer: Scorer) -> Iterator[Batch]:
    done = 0
    for batch in scorer.data:
        with noting(functools.partial(scorer.batch_name, done, len(batch.labels))):
            outputs = run_batch(model, batch, scorer.model)
        yield Batch(scorer.to_store(outputs, batch), [])
        done += len(batch.labels)


def counted_outputs(model: Runnable, scorer: Scorer) -> Iterator[np.ndarray]:
    """Batch by batch, the array on which fidelity is measured, before any post-process hook."""
    keep = scorer.task.keep
    return (first(keep(run_batch(model, batch, scorer.model), batch)) for batch in scorer.data)


def run_batch(model: Runnable, batch: Batch, signature: Signature) -> Arrays:
    size = len(batch.labels)
    padded = max(size, signature.fixed_batch or 0)
    outputs = model.run(repeat_to(batch.arrays, padded))
    name, main = next(iter(outputs.items()))
    outputs = {k: array for k, v in outputs.items() if (array := _as_numbers(v)) is not None}
    if not isinstance(main, np.ndarray) or main.dtype == object:
        raise PipelineError(f"the first output, {name!r}, must be a tensor of numbers")
    if main.shape[:1] != (padded,):
        raise PipelineError(
            f"the first output, {name!r}, has shape {list(main.shape)} for {padded} "
            "samples; it must have one entry for each on axis 0"
        )
    return {k: v[:size] if v.shape[:1] == (padded,) else v for k, v in outputs.items()}


def _as_numbers(output: Any) -> np.ndarray | None:
    """Texts by their checksums, and scikit-learn's maps of probabilities by their values."""
    if isinstance(output, list) and output and all(isinstance(row, dict) for row in output):
        return np.array([list(row.values()) for row in output])
    if isinstance(output, np.ndarray) and output.dtype == object:
        return np.array([crc32(text.encode()) for text in output.flat]).reshape(output.shape)
    return output if isinstance(output, np.ndarray) else None
