"""Sharing work out over a Ray cluster. Ray is imported only when one is asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pipeline.core.errors import PipelineError

if TYPE_CHECKING:
    from pipeline.cluster.workers import Workers

_workers: ContextVar["Workers | None"] = ContextVar("workers", default=None)


def current_workers() -> "Workers | None":
    return _workers.get()


@contextmanager
def use_cluster(address: str | None) -> Iterator[None]:
    """``local`` starts one for the length of the block."""
    if address is None:
        yield
        return
    if find_spec("ray") is None:
        raise PipelineError("--cluster needs Ray. Install this package with its 'ray' extra.")
    from pipeline.cluster.connection import connect

    with connect(address) as workers:
        token = _workers.set(workers)
        try:
            yield
        finally:
            _workers.reset(token)
