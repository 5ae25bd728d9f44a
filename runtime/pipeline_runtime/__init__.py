"""Run a model that pipeline has finished, with none of the libraries that made it.

The names in ``__all__`` are the public interface. Submodules are internal.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this once, as it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from pipeline_runtime.errors import PipelineError
    from pipeline_runtime.loading import load
    from pipeline_runtime.model import Model

__all__ = ["Model", "PipelineError", "load"]

_HOMES = {"Model": "model", "PipelineError": "errors", "load": "loading"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name != "PipelineError" and not find_spec("onnxruntime"):
        raise ModuleNotFoundError(
            "ONNX Runtime is not installed. Install this package with its 'cpu' or 'gpu' extra."
        )
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
