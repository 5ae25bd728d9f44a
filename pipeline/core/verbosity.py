"""Keeping libraries' warnings, logs and progress bars out of the terminal, unless asked for."""

import io
import logging
import os
import site
import sys
import sysconfig
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from pipeline.core.fingerprint import OUR_FOLDERS
from pipeline_runtime.verbosity import is_verbose

_LIBRARIES = {
    *("torch", "torchrec", "timm", "onnx_ir", "onnxscript", "PIL", "httpx2"),
    *("transformers", "sentence_transformers", "datasets", "huggingface_hub", "optimum", "peft"),
}
# Code that lies anywhere else is the user's own.
_LIBRARY_FOLDERS = (
    *(*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")),
    *(f"{folder}{os.sep}" for folder in OUR_FOLDERS),
    "<frozen",
)
_BELOW_EVERY_HANDLER = logging.NOTSET - 1
_lock, _undo, _quiet_blocks = threading.Lock(), ExitStack(), 0


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide libraries' logs and warnings. Of overlapping runs, the last to finish restores them."""
    global _quiet_blocks
    with _lock:
        _quiet_blocks += 1
        if _quiet_blocks == 1 and not is_verbose():
            _switch_off()
    try:
        yield
    finally:
        with _lock:
            _quiet_blocks -= 1
            if not _quiet_blocks:
                _undo.close()


def _switch_off() -> None:
    make_record = logging.getLogRecordFactory()

    def make_quiet_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        # A logger's level would not hold, because libraries set their own as they load.
        record = make_record(*arguments, **options)
        is_on_root = record.name == "root" and record.pathname.startswith(_LIBRARY_FOLDERS)
        if is_on_root or str(record.name).partition(".")[0] in _LIBRARIES:
            record.levelno = _BELOW_EVERY_HANDLER
        return record

    logging.setLogRecordFactory(make_quiet_record)
    _undo.callback(logging.setLogRecordFactory, make_record)
    # A warnings filter would lose to those that libraries put before it as they load.
    _undo.enter_context(warnings.catch_warnings())
    show = warnings.showwarning

    def show_own(message: Any, category: Any, filename: str, *place: Any) -> None:
        if not filename.startswith(_LIBRARY_FOLDERS):
            show(message, category, filename, *place)

    warnings.showwarning = show_own  # type: ignore[assignment]


@contextmanager
def quiet_datasets() -> Iterator[None]:
    """Also hide the progress bars of ``datasets``, which means importing that library."""
    import datasets

    with quiet_libraries():
        if not is_verbose() and not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            _undo.callback(datasets.enable_progress_bars)
        yield


@contextmanager
def quiet_streams() -> Iterator[None]:
    """Discard what is printed in the block, for a library that does not use logging."""
    out, err = (sys.stdout, sys.stderr) if is_verbose() else (io.StringIO(), io.StringIO())
    with redirect_stdout(out), redirect_stderr(err):
        yield
