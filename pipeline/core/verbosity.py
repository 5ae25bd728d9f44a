"""Keeping libraries' warnings, logs and progress bars out of the terminal, unless asked for."""

import io
import logging
import os
import site
import sysconfig
import threading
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
    f"{Path(__file__).parents[1]}{os.sep}",
    "<frozen",
)
_BELOW_EVERY_HANDLER = -1
_verbose = False
_lock, _filters, _quiet_blocks = threading.Lock(), ExitStack(), 0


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
    """Runs in several threads share one filter, which the last to finish takes away."""
    global _quiet_blocks
    with _lock:
        if not _quiet_blocks:
            _filters.enter_context(_filtering())
        _quiet_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _quiet_blocks -= 1
            if not _quiet_blocks:
                _filters.close()


@contextmanager
def _filtering() -> Iterator[None]:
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
