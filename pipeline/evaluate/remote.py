"""Evaluating shards on a cluster's workers."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from pipeline.cluster.files import Files, write_files
from pipeline.core.artifact import Artifact
from pipeline.core.progress import track
from pipeline.evaluate.machine import integer_features
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.stored_outputs import stored_form
from pipeline.sessions import Settings, session_for
from pipeline.tasks.base import Task
from pipeline_runtime.batching import Batch
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.runners import run_batch
from pipeline_runtime.sessions.session import Session
from pipeline_runtime.signature import Signature

if TYPE_CHECKING:
    from pipeline.cluster.workers import Workers

# A worker keeps the last model loaded between shards.
_session: dict[str, Session] = {}


def remote_outputs(
    workers: "Workers", artifact: Artifact, settings: Settings, shards: Sequence[Scorer]
) -> Iterator[list[Batch]]:
    one_thread = settings.model_copy(update={"threads": 1, "parallel": False})
    model = (
        f"{artifact.key} {one_thread}",
        workers.send(artifact.folder),
        artifact.model_path.name,
        integer_features(),
        one_thread,
    )
    calls = ((*model, s.model, list(s.data), None if s.post_process else s.task) for s in shards)
    title = f"Evaluating the {artifact.name} stage on the cluster"
    return track(workers.map(_evaluate, calls), title, len(shards))


def _evaluate(
    key: str,
    files: Files,
    name: str,
    features: str,
    settings: Settings,
    signature: Signature,
    batches: list[Batch],
    task: Task | None,
) -> list[Batch]:
    if features != integer_features():
        raise PipelineError(
            f"its CPU has {integer_features()!r} and the driver's {features!r}, so their int8 "
            "results could differ"
        )
    if key not in _session:
        _session.clear()
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            write_files(files, Path(folder))
            _session[key] = session_for(Path(folder, name), settings)
    outputs = ((run_batch(_session[key], batch, signature), batch) for batch in batches)
    return [
        Batch(stored_form(task, arrays, batch) if task else arrays, [None] * len(batch.labels))
        for arrays, batch in outputs
    ]
