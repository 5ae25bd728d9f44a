"""A model's outputs on the evaluation data, cached on disk."""

from collections.abc import Iterator
from pathlib import Path

from pipeline.artifact import Artifact
from pipeline.batching import repeat_to
from pipeline.cache import Cache
from pipeline.data.store import Batch, Store, write_batches
from pipeline.errors import PipelineError
from pipeline.evaluate.machine import cpu_name
from pipeline.evaluate.metrics import Scorer
from pipeline.fingerprint import code_digest
from pipeline.progress import track
from pipeline.runtime import VERSION, Session
from pipeline.tasks import TASKS


def model_outputs(artifact: Artifact, scorer: Scorer, threads: int, cache: Cache) -> Store:
    def build(folder: Path) -> None:
        session = Session(artifact.model_path, threads=threads)
        write_batches(folder, run_over_data(session, scorer, f"the {artifact.name} stage"))

    task = scorer.model.task
    key = {
        "model": artifact.key,
        "data": scorer.data.fingerprint,
        "kept": [task, scorer.post_process is None, code_digest("tasks")],
        "positions": TASKS[task].class_labels or scorer.data.store.labels,
        # Kernels differ between CPUs, and so can their results.
        "runtime": [VERSION, cpu_name()],
    }
    return Store(cache.entry("outputs", key, build))


def run_over_data(session: Session, scorer: Scorer, title: str) -> Iterator[Batch]:
    for batch in track(scorer.data, f"Evaluating {title}", scorer.data.batch_count):
        size = len(batch.labels)
        padded = max(size, scorer.model.fixed_batch or 0)
        outputs = session.run(repeat_to(batch.arrays, padded))
        name, first = next(iter(outputs.items()))
        if first.shape[:1] != (padded,):
            raise PipelineError(
                f"the first output, {name!r}, has shape {list(first.shape)} for {padded} "
                "samples; it must have one entry for each on axis 0"
            )
        outputs = {k: v[:size] if v.shape[:1] == (padded,) else v for k, v in outputs.items()}
        yield Batch(scorer.to_store(outputs, batch), [])
