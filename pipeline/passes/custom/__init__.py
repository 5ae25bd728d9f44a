"""A pass from a user script."""

from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from pipeline.errors import PipelineError
from pipeline.graph.files import save_model
from pipeline.registry import Hook
from pipeline.runtime import Session


def apply_hook(hook: Hook, source: Path, target: Path) -> dict[str, Any]:
    model = onnx.load(source)
    before = _interface(model)
    result = hook(model)
    result = model if result is None else result
    if not isinstance(result, onnx.ModelProto):
        raise PipelineError(
            f"pass {hook.name!r} must return an onnx.ModelProto, not {type(result).__name__}"
        )
    if (after := _interface(result)) != before:
        raise PipelineError(
            f"pass {hook.name!r} changed the model's inputs and outputs from {before} to {after}"
        )
    save_model(ir.from_proto(result), target)
    try:
        Session(target, optimize=False)
    except PipelineError as error:
        raise PipelineError(f"after pass {hook.name!r}, {error}") from error
    return {}


def _interface(model: onnx.ModelProto) -> list[list[str]]:
    return [[value.name for value in values] for values in (model.graph.input, model.graph.output)]
