"""Errors that a program may print or log."""

from collections.abc import Iterator
from contextlib import contextmanager

from pipeline_runtime.errors import PipelineError


@contextmanager
def clean_errors() -> Iterator[None]:
    """Remove secrets and terminal escapes from the message of an error that leaves the block."""
    try:
        yield
    except PipelineError as error:
        # Its patterns take too long to compile for a start that has no error.
        from pipeline_runtime.redaction import clean

        error.args = (clean(str(error)),)
        raise
