"""Turn a PyTorch model into a small, fast ONNX model and prove what accuracy that cost.

The names in ``__all__`` are the public interface. Submodules are internal.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this once, as it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from pipeline.core.errors import PipelineError
    from pipeline.hooks.registry import Registry
    from pipeline.models.zoo import ModelAttribute, model_zoo
    from pipeline.report.model import Report
    from pipeline.runner import run
    from pipeline.serve import load
    from pipeline.verdict.baseline import compare

__all__ = [
    "ModelAttribute",
    "PipelineError",
    "Registry",
    "Report",
    "compare",
    "load",
    "model_zoo",
    "run",
]

_HOMES = {
    "ModelAttribute": "models.zoo",
    "PipelineError": "core.errors",
    "Registry": "hooks.registry",
    "Report": "report.model",
    "compare": "verdict.baseline",
    "load": "serve",
    "model_zoo": "models.zoo",
    "run": "runner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(f"pipeline.{_HOMES[name]}"), name)
