"""Applying passes in order, each cached under its parent's key and its own ingredients."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.artifact import DETAILS_FILE, MODEL_FILE, Artifact
from pipeline.core.cache import Cache, write_json
from pipeline.core.fingerprint import code_digest
from pipeline.core.memory import release_memory
from pipeline.core.progress import step
from pipeline.core.signature import Signature
from pipeline.data.batches import Data
from pipeline.hooks.hook import Hook
from pipeline.models.spec import TORCH_LIBRARIES, ModelSpec
from pipeline.passes.fixed_signature import fixed_signature
from pipeline.passes.options import (
    BUILT_IN,
    Export,
    FixShapes,
    Float16,
    Optimize,
    ReduceTokens,
    TuneRuntime,
)
from pipeline.passes.quantize_options import Quantize
from pipeline.runtime.session import VERSION

Pass = Export | Optimize | ReduceTokens | Quantize | Float16 | FixShapes | TuneRuntime | Hook

_STAGES: dict[type, str] = {kind: name for name, kind in BUILT_IN.items()}
_ONNX_LIBRARIES = ("numpy", "onnx", "onnx-ir", "onnxscript")


@dataclass(frozen=True)
class Context:
    model: ModelSpec
    signature: Signature
    sample_shapes: dict[str, tuple[int, ...]]
    """A shape that each input is known to accept, without the batch axis."""
    calibration: Data | None
    cache: Cache


def needs_calibration(passes: Sequence[Pass]) -> bool:
    return any(
        isinstance(item, Float16) or (isinstance(item, Quantize) and item.mode != "dynamic")
        for item in passes
    )


def apply_passes(passes: Sequence[Pass], context: Context) -> list[Artifact]:
    """An artifact for each pass but ``tune_runtime``, which comes last and changes no model."""
    artifacts: list[Artifact] = []
    for item in passes:
        if not isinstance(item, TuneRuntime):
            artifacts.append(_apply(item, artifacts[-1] if artifacts else None, context))
    return artifacts


def _apply(item: Pass, parent: Artifact | None, context: Context) -> Artifact:
    def fill(folder: Path) -> None:
        write_json(folder / DETAILS_FILE, _build(item, parent, context, folder / MODEL_FILE))
        release_memory()

    stage = _STAGES.get(type(item), "custom")
    folder = context.cache.entry(stage, _key(item, parent, context), fill)
    return Artifact(item.name if isinstance(item, Hook) else stage, folder)


def _key(item: Pass, parent: Artifact | None, context: Context) -> list[Any]:
    """Passes use each other's code, so every key covers all of it, as do the keys made from it."""
    data = _calibration(item, context)
    return [
        parent.key if parent else [context.model.fingerprint, code_digest(*TORCH_LIBRARIES)],
        item.fingerprint if isinstance(item, Hook) else item.model_dump(),
        context.sample_shapes if isinstance(item, Optimize | FixShapes) else None,
        data and data.fingerprint,
        [code_digest(*_ONNX_LIBRARIES), VERSION],
    ]


def _calibration(item: Pass, context: Context) -> Data | None:
    return context.calibration if needs_calibration([item]) else None


def _build(item: Pass, parent: Artifact | None, context: Context, target: Path) -> dict[str, Any]:
    """Each implementation is imported only here: a repeated run needs none of them."""
    model, data = context.model, _calibration(item, context)
    if isinstance(item, Export):
        from pipeline.passes.export import export

        with step(f"Exporting {model.name}"):
            # The model's own signature: the context's may have fixed shapes.
            return export(model, model.signature(context.cache), item, target)
    assert parent is not None
    match item:
        case Optimize():
            from pipeline.passes.optimize import optimize

            return optimize(parent.model_path, item, context.sample_shapes, target)
        case ReduceTokens():
            from pipeline.passes.reduce_tokens import reduce_tokens

            with step("Reducing tokens"):
                return reduce_tokens(parent.model_path, item.keep, target)
        case Quantize():
            from pipeline.passes.quantize import quantize

            return quantize(parent, item, data, context.cache, target)
        case Float16():
            from pipeline.passes.float16 import float16

            assert data is not None
            return float16(parent.model_path, item, data, target)
        case FixShapes():
            from pipeline.passes.fix_shapes import fix_shapes

            signature = fixed_signature(model.signature(context.cache), item)
            with step("Fixing shapes"):
                return fix_shapes(parent.model_path, signature, context.sample_shapes, target)
        case _:
            from pipeline.passes.custom import apply_hook

            assert isinstance(item, Hook)
            with step(f"Applying {item.name}"):
                return apply_hook(item, parent.model_path, target)
