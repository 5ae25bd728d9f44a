"""Running functions on the workers, which share no disk with this machine."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import ray

from pipeline.cluster.files import Files, read_files
from pipeline.core.fingerprint import code_digest
from pipeline.core.progress import silenced
from pipeline.hooks.scripts import script_modules
from pipeline_runtime.errors import PipelineError, summary
from pipeline_runtime.sessions.session import VERSION

_RETRIES = 5


class Workers:
    def __init__(self) -> None:
        self._sent: dict[Path, Files] = {}

    @property
    def count(self) -> int:
        return max(int(ray.cluster_resources().get("CPU", 0)), 1)

    def send(self, folder: Path) -> Files:
        """Put a cache entry in the object store, only once, since an entry never changes."""
        if folder not in self._sent:
            self._sent[folder] = {name: ray.put(data) for name, data in read_files(folder).items()}
        return self._sent[folder]

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Start a function on a worker, and send the user's code with it.

        Ray runs it again elsewhere if its worker dies.
        """
        modules = script_modules()
        for module in modules:
            ray.cloudpickle.register_pickle_by_value(module)
        try:
            return _call.remote(_software(), function, arguments)
        except TypeError as error:
            raise PipelineError(f"cannot send a hook to the workers: {summary(error)}") from error
        finally:
            for module in modules:
                ray.cloudpickle.unregister_pickle_by_value(module)

    def result(self, task: Any) -> Any:
        try:
            return ray.get(task)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            text = cause if isinstance(cause, PipelineError) else summary(cause)
            raise PipelineError(f"on a worker: {text}") from error

    def map(self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """Yield the calls' results in order. Only a few run ahead, so that memory stays flat."""
        tasks = (self.submit(function, *arguments) for arguments in calls)
        pending = list(islice(tasks, 2 * self.count))
        while pending:
            yield self.result(pending.pop(0))
            pending += islice(tasks, 1)


@cache
def _software() -> str:
    return code_digest("numpy") + VERSION


@ray.remote(max_retries=_RETRIES)
def _call(software: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if software != _software():
        raise PipelineError("pipeline, NumPy or ONNX Runtime is another version than on the driver")
    with silenced():
        return function(*arguments)
