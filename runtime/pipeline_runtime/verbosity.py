"""Whether the user has asked to see what libraries log."""

from collections.abc import Iterator
from contextlib import contextmanager

_verbose = False


def is_verbose() -> bool:
    return _verbose


@contextmanager
def verbosity(verbose: bool) -> Iterator[None]:
    global _verbose
    before, _verbose = _verbose, verbose
    try:
        yield
    finally:
        _verbose = before
