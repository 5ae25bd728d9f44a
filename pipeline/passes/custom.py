"""A pass from a user script."""

from pathlib import Path
from typing import Any

from pydantic import InstanceOf

from pipeline.core.artifact import PassResult
from pipeline.core.progress import step
from pipeline.hooks.hook import Hook
from pipeline.passes.base import Context, Pass, PassRun
from pipeline.sessions import session_for
from pipeline_runtime.errors import PipelineError

Shapes = dict[str, list[int | None]]


class HookPass(Pass):
    """A function that edits an ``onnx.ModelProto``."""

    is_repeatable = True
    hook: InstanceOf[Hook]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.hook.name

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.hook.options)

    def key(self, context: Context) -> Any:
        return self.hook.fingerprint

    def apply(self, run: PassRun) -> PassResult:
        with step(f"Applying {self.name}"):
            _apply_hook(self.hook, run.source, run.output)
        return PassResult()


def _apply_hook(hook: Hook, source: Path, target: Path) -> None:
    import onnx

    from pipeline.graph.files import from_proto, save_model

    model = onnx.load(source)
    before = _interface(model)
    result = hook(model)
    result = model if result is None else result
    if not isinstance(result, onnx.ModelProto):
        raise hook.returned(result, "an onnx.ModelProto")
    for kind, old, new in zip(("inputs", "outputs"), before, _interface(result), strict=True):
        if list(old) != list(new) or not all(map(_agree, old.values(), new.values())):
            raise hook.fault(f"expected the model to keep its {kind}, {old}, but got {new}")
    with hook.locating_errors():
        edited = from_proto(result)
    save_model(edited, target)
    try:
        session_for(target, optimize=False)
    except PipelineError as error:
        raise hook.fault(f"expected a valid model, but {error}") from error


def _interface(model: Any) -> list[Shapes]:
    """Return the shapes of the inputs and of the outputs, by name.

    The task reads the first output, so its shape must hold. Later outputs get an empty shape here:
    they are compared with fp32's when the model is judged, which shows a change in theirs.
    """

    def shape(value: Any) -> list[int | None]:
        return [
            axis.dim_value if axis.dim_value > 0 else None
            for axis in value.type.tensor_type.shape.dim
        ]

    inputs = {value.name: shape(value) for value in model.graph.input}
    return [inputs, {v.name: [] if i else shape(v) for i, v in enumerate(model.graph.output)}]


def _agree(old: list[int | None], new: list[int | None]) -> bool:
    """Tell whether two shapes agree. A pass may fix or open an axis, or leave a shape unknown."""
    same = (a == b or None in (a, b) for a, b in zip(old, new, strict=False))
    return not old or not new or (len(old) == len(new) and all(same))
