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

# These set their logger's level as they load, from a variable.
_VARIABLES = {
    "torch": ("TORCH_LOGS", "-all"),
    "transformers": ("TRANSFORMERS_VERBOSITY", "critical"),
    "datasets": ("DATASETS_VERBOSITY", "critical"),
    "huggingface_hub": ("HF_HUB_VERBOSITY", "critical"),
}
_LOGGERS = (
    "sentence_transformers",
    "optimum",
    "peft",
    "timm",
    "torchrec",
    "onnx_ir",
    "onnxscript",
    "PIL",
    "httpx2",
)
# Code that lies anywhere else is the user's own.
_LIBRARY_FOLDERS = (
    *(*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")),
    *(f"{folder}{os.sep}" for folder in OUR_FOLDERS),
    "<frozen",
)
_lock, _undo, _quiet_blocks = threading.Lock(), ExitStack(), 0


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Runs in several threads share the switches, which the last to finish sets back."""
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
    for logger in map(logging.getLogger, (*_VARIABLES, *_LOGGERS)):
        variable, value = _VARIABLES.get(logger.name, ("", ""))
        if not variable or (logger.level and logger.name in sys.modules):
            _undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        elif variable not in os.environ:
            os.environ[variable] = value
            _undo.callback(_unset, logger, variable)
    logging.root.addFilter(is_own := lambda log: not log.pathname.startswith(_LIBRARY_FOLDERS))
    _undo.callback(logging.root.removeFilter, is_own)
    # A warnings filter would lose to those that libraries put before it as they load.
    _undo.enter_context(warnings.catch_warnings())
    show = warnings.showwarning

    def show_own(message: Any, category: Any, filename: str, *place: Any) -> None:
        if not filename.startswith(_LIBRARY_FOLDERS):
            show(message, category, filename, *place)

    warnings.showwarning = show_own  # type: ignore[assignment]


def _unset(logger: logging.Logger, variable: str) -> None:
    """A library that has loaded meanwhile gets the level that it would have given itself."""
    os.environ.pop(variable, None)
    if logger.level and logger.name in sys.modules:
        logger.setLevel(logging.WARNING)
        if logger.name == "torch":
            sys.modules["torch"]._logging.set_logs()


@contextmanager
def quiet_datasets() -> Iterator[None]:
    """Apart from the rest, because it has to load the library."""
    import datasets

    with quiet_libraries():
        if not is_verbose() and not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            _undo.callback(datasets.enable_progress_bars)
        yield


@contextmanager
def quiet_streams() -> Iterator[None]:
    """For a library that simply prints."""
    out, err = (sys.stdout, sys.stderr) if is_verbose() else (io.StringIO(), io.StringIO())
    with redirect_stdout(out), redirect_stderr(err):
        yield
