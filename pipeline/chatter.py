"""Keeping libraries' warnings, logs and progress bars out of the terminal, unless asked for."""

import io
import logging
import site
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

# Code that lies anywhere else is the user's own.
_LIBRARY_FOLDERS = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parent),
    "<frozen",
)
_BELOW_EVERY_HANDLER = -1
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


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Goes by where a message comes from: libraries set filters and handlers as they load."""
    make_record, show = logging.getLogRecordFactory(), warnings.showwarning

    def make_quiet_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if _is_hidden(record.pathname):
            record.levelno = _BELOW_EVERY_HANDLER
        return record

    def show_unless_hidden(message: Any, category: Any, filename: str, *place: Any) -> None:
        if not _is_hidden(filename):
            show(message, category, filename, *place)

    logging.setLogRecordFactory(make_quiet_record)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_unless_hidden  # type: ignore[assignment]
            yield
    finally:
        logging.setLogRecordFactory(make_record)


def _is_hidden(file: str) -> bool:
    return not _verbose and file.startswith(_LIBRARY_FOLDERS)


@contextmanager
def quiet_datasets() -> Iterator[None]:
    """Apart from the rest, because it has to load the library."""
    import datasets

    with ExitStack() as stack:
        if not _verbose and not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield


@contextmanager
def quiet_streams() -> Iterator[None]:
    """For a library that simply prints."""
    with ExitStack() as stack:
        if not _verbose:
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        yield
