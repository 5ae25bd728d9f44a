"""Keeping libraries' chatter out of the terminal for the length of a run."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import datasets

_LIBRARIES = r"(torch|transformers|timm|datasets|huggingface_hub|onnx|copyreg|contextlib)"


@contextmanager
def quiet_libraries() -> Iterator[None]:
    with ExitStack() as stack:
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=_LIBRARIES)
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield
