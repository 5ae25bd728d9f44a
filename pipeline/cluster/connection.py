"""Joining a Ray cluster, or starting one that talks to nothing outside this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from pipeline.core.errors import PipelineError, summary
from pipeline.core.progress import step
from pipeline.runtime.settings import default_threads

if TYPE_CHECKING:
    from pipeline.cluster.workers import Workers

LOCAL = "local"


@contextmanager
def connect(address: str) -> Iterator["Workers"]:
    with ExitStack() as stack:
        environment = {"RAY_USAGE_STATS_ENABLED": "0"}
        options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
        if address == LOCAL:
            environment |= _private_environment(Path(stack.enter_context(TemporaryDirectory())))
            options |= {"num_cpus": default_threads(), "include_dashboard": False}
        with patch.dict(os.environ, environment), step("Connecting to Ray"):
            import ray

            # A program that has joined a cluster already keeps its connection.
            if not ray.is_initialized():
                try:
                    ray.init(address, **options)
                except (ConnectionError, ValueError, RuntimeError) as error:
                    raise PipelineError(f"--cluster {address}: {summary(error)}") from error
                stack.callback(ray.shutdown)
        from pipeline.cluster.workers import Workers

        yield Workers()


def _private_environment(home: Path) -> dict[str, str]:
    # Even with usage reporting off, Ray asks the clouds' metadata services where it runs, unless
    # it finds a launcher's file in the home folder.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Despite its name, this switch keeps Ray on the loopback address on every platform.
    return {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
