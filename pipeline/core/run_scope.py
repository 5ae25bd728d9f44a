"""Clean-up that waits for the end of the run, however that ends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from tempfile import mkdtemp

from pipeline.core.disk import remove_folder

_current: ContextVar[ExitStack | None] = ContextVar("run", default=None)


@contextmanager
def run_scope() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_current.reset, _current.set(stack))
        yield


def at_end(callback: Callable[[], object]) -> None:
    """Call a function when the run ends, the last added first. Outside a run it is never called."""
    if stack := _current.get():
        stack.callback(callback)


def scratch_folder() -> Path:
    folder = Path(mkdtemp(prefix="pipeline-"))
    at_end(lambda: remove_folder(folder))
    return folder
