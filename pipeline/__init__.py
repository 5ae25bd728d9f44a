"""Turn a PyTorch model into a small, fast ONNX model and prove what accuracy that cost.

The names in ``__all__`` are the public interface. Submodules are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline_runtime.errors import PipelineError

if TYPE_CHECKING:
    from pipeline.hooks.registry import Registry
    from pipeline.models.zoo import ModelAttribute, model_zoo
    from pipeline.report.model import Report
    from pipeline.runner import run
    from pipeline.verdict.baseline import compare
    from pipeline_runtime.loading import load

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
    "ModelAttribute": "pipeline.models.zoo",
    "Registry": "pipeline.hooks.registry",
    "Report": "pipeline.report.notebook",
    "compare": "pipeline.verdict.baseline",
    "load": "pipeline_runtime.loading",
    "model_zoo": "pipeline.models.zoo",
    "run": "pipeline.runner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
