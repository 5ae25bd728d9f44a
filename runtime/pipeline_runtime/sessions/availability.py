"""Whether this machine has the runtime and the provider that a session needs."""

import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime as ort

from pipeline_runtime.errors import PipelineError, summary
from pipeline_runtime.sessions.session import VERSION, Session
from pipeline_runtime.sessions.settings import CPU_PROVIDER, SessionSettings


def require_backend(settings: SessionSettings) -> None:
    """Refuse a provider that cannot run a tiny model: a GPU build lists unusable ones too."""
    backend = settings.backend
    provider, install = backend.execution_providers[0], f"Run: {backend.install}"
    if provider == CPU_PROVIDER:
        return
    if backend.runtime != "onnxruntime":
        if not find_spec(backend.runtime):
            raise unavailable(settings.provider, f"{backend.runtime} is not installed", install)
        return
    if provider not in ort.get_available_providers():
        raise unavailable(settings.provider, f"this ONNX Runtime build has no {provider}", install)
    from onnxruntime.datasets import get_example

    with redirect_stdout(sys.stderr):
        ort.preload_dlls()
    try:
        # The options may describe the shapes of the real model.
        plain = settings.model_copy(update={"provider_options": {}, "cuda_graphs": 0})
        Session(Path(get_example("sigmoid.onnx")), plain).run({"x": np.ones((3, 4, 5), np.float32)})
    except PipelineError as error:
        cure = (
            f"It needs {backend.requirements} that ONNX Runtime {VERSION} was built for. "
            f"For those that pip has, run: {backend.install}"
        )
        detail = f" ({summary(error.__cause__)})" if error.__cause__ else ""
        cause = f"it is installed but did not start{detail}"
        raise unavailable(settings.provider, cause, cure) from error


def require_cache(settings: SessionSettings) -> None:
    """Refuse another runtime, since keys and values are kept in ONNX Runtime's own memory."""
    if settings.backend.runtime != "onnxruntime":
        cause = "it cannot run a model that generates"
        raise unavailable(settings.provider, cause, "Leave it out.")


def unavailable(provider: str, cause: str, cure: str) -> PipelineError:
    from importlib.metadata import packages_distributions

    if len(set(packages_distributions().get("onnxruntime", ()))) > 1:
        cause += ". onnxruntime and onnxruntime-gpu are both installed, and one hides the other"
    return PipelineError(f"provider {provider!r} is not available: {cause}. {cure}")
