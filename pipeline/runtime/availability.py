"""Whether this machine can run a target."""

import sys
from contextlib import redirect_stdout
from importlib.metadata import packages_distributions
from importlib.util import find_spec

import numpy as np
import onnxruntime as ort

from pipeline.core.cpu import cpu_flags
from pipeline.core.errors import PipelineError, summary
from pipeline.runtime.session import VERSION, Session
from pipeline.targets.base import DEFAULT_TARGET, Target

_ONE_NODE = (
    '<ir_version: 8, opset_import: ["" : 17]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
)


def is_always_here(target: Target) -> bool:
    """Whether this CPU runs it, with nothing more to install."""
    flags = set(target.cpu_flags)
    return target.runs_anywhere and (not flags or not flags.isdisjoint(cpu_flags()))


def require_target(target: Target) -> None:
    """Runs a one-node model on it: a GPU build lists providers whose libraries are missing."""
    if is_always_here(target):
        return
    if target.runs_anywhere:
        raise _unavailable(
            target, f"this CPU lacks {target.cpu_flags[0]}", "Run on one that has it."
        )
    if target.runtime != "onnxruntime":
        if not find_spec(target.runtime):
            raise _unavailable(
                target, f"{target.runtime} is not installed", f"Run: {target.install}"
            )
        return
    if target.execution_provider not in ort.get_available_providers():
        cause = f"this ONNX Runtime build has no {target.execution_provider}"
        raise _unavailable(target, cause, f"Run: {target.install}")
    import onnx

    with redirect_stdout(sys.stderr):
        ort.preload_dlls()
    try:
        session = Session(onnx.parser.parse_model(_ONE_NODE).SerializeToString(), target.name)
        session.run({"x": np.ones(1, np.float32)})
    except PipelineError as error:
        cure = (
            f"It needs {target.requirements} that ONNX Runtime {VERSION} was built for. "
            f"For those that pip has, run: {target.install}"
        )
        detail = f" ({summary(error.__cause__)})" if error.__cause__ else ""
        raise _unavailable(target, f"it is installed but did not start{detail}", cure) from error


def require_generation(target: Target) -> None:
    """The cache of keys and values is kept in ONNX Runtime's own memory."""
    if target.runtime != "onnxruntime":
        raise _unavailable(target, "it cannot run a model that generates", "Leave it out.")


def _unavailable(target: Target, cause: str, cure: str) -> PipelineError:
    if len(set(packages_distributions().get("onnxruntime", ()))) > 1:
        cause += ". onnxruntime and onnxruntime-gpu are both installed, and one hides the other"
    flags = f"--provider {DEFAULT_TARGET} --set 'build_for=[{target.name}]'"
    return PipelineError(
        f"provider {target.name!r} is not available: {cause}. {cure}\n"
        f"To build its model here without timing it: {flags}"
    )
