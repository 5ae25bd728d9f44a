"""Sharing work out over a Ray cluster. Ray is imported only when one is asked for."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from pipeline.core.progress import step
from pipeline_runtime.errors import PipelineError, failing_as
from pipeline_runtime.sessions.settings import default_threads

if TYPE_CHECKING:
    from pipeline.cluster.workers import Workers

_workers: ContextVar["Workers | None"] = ContextVar("workers", default=None)
LOCAL = "local"


def current_workers() -> "Workers | None":
    return _workers.get()


@contextmanager
def use_cluster(address: str | None) -> Iterator[None]:
    """Use a Ray cluster in the block. ``local`` starts one that talks to no other machine."""
    with ExitStack() as stack:
        if address is not None:
            _connect(address, stack)
            from pipeline.cluster.workers import Workers

            stack.callback(_workers.reset, _workers.set(Workers()))
        yield


def _connect(address: str, stack: ExitStack) -> None:
    from unittest.mock import patch

    if find_spec("ray") is None:
        raise PipelineError("--cluster needs Ray. Install this package with its 'ray' extra.")
    environment = {"RAY_USAGE_STATS_ENABLED": "0"}
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address == LOCAL:
        environment |= _private_environment(Path(stack.enter_context(TemporaryDirectory())))
        options |= {"num_cpus": default_threads(), "include_dashboard": False}
    with patch.dict(os.environ, environment), step("Connecting to Ray"):
        import ray

        # A program that has joined a cluster already keeps its connection.
        if not ray.is_initialized():
            with failing_as(f"--cluster {address}", (ConnectionError, ValueError, RuntimeError)):
                ray.init(address, **options)
            stack.callback(ray.shutdown)


def _private_environment(home: Path) -> dict[str, str]:
    # Even with usage reporting off, Ray asks the clouds' metadata services where it runs, unless
    # it finds a launcher's file in the home folder.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Despite its name, this switch keeps Ray on the loopback address on every platform.
    return {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
