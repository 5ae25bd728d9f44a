"""A model's outputs on the evaluation data, cached on disk."""

from collections.abc import Iterator
from pathlib import Path

from pipeline.artifact import Artifact
from pipeline.cache import Cache
from pipeline.data.batches import Data
from pipeline.data.store import Batch, Store, write_batches
from pipeline.errors import PipelineError
from pipeline.evaluate.machine import cpu_name
from pipeline.progress import track
from pipeline.runtime import VERSION, Session
from pipeline.signature import batch_size, repeat_to


def model_outputs(
    artifact: Artifact, data: Data, fixed_batch: int | None, threads: int, cache: Cache
) -> Store:
    def batches() -> Iterator[Batch]:
        session = Session(artifact.model_path, threads=threads)
        for batch in track(data, f"Evaluating the {artifact.name} stage", data.batch_count):
            size = batch_size(batch.arrays)
            padded = max(size, fixed_batch or 0)
            outputs = session.run(repeat_to(batch.arrays, padded))
            name, first = next(iter(outputs.items()))
            if first.shape[:1] != (padded,):
                raise PipelineError(
                    f"the first output, {name!r}, has shape {list(first.shape)} for {padded} "
                    "samples; it must have one entry for each on axis 0"
                )
            outputs = {k: v[:size] if v.shape[:1] == (padded,) else v for k, v in outputs.items()}
            yield Batch(outputs, [])

    def build(folder: Path) -> None:
        write_batches(folder, batches())

    # Kernels differ between CPUs, and so can their results.
    key = [artifact.key, data.fingerprint, VERSION, cpu_name()]
    return Store(cache.entry("outputs", key, build))
