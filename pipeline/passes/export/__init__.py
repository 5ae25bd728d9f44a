"""The plain fp32 ONNX model, which is the reference for every measurement."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from pipeline.core.artifact import Artifact, PassResult
from pipeline.core.fingerprint import code_digest
from pipeline.core.options import Count, Text
from pipeline.core.progress import step
from pipeline.hooks.registry import Registry
from pipeline.models.spec import TORCH_LIBRARIES
from pipeline.passes.base import Context, Pass, PassRun
from pipeline.passes.fix_shapes import FixShapes
from pipeline_runtime.batching import Arrays
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import Signature, TensorSpec


class ExportResult(PassResult, frozen=True):
    max_error: float | None = None
    """The largest error against PyTorch, or ``None`` for a model that came as an ONNX file."""
    checked_shapes: list[dict[str, list[int]]] = Field(default_factory=list)
    outputs: list[TensorSpec] = Field(default_factory=list)
    way: str | None = None
    failed_ways: dict[str, str] = Field(default_factory=dict)
    """The ways of exporting that were tried first, and what was wrong with each."""
    sees_branches: bool = True
    padded_length: int | None = None
    fixed_shapes: dict[str, tuple[int | str, ...]] = Field(default_factory=dict)
    """The shapes of the inputs in which the model's code fixed an axis meant to be dynamic."""

    @property
    def may_miss_branches(self) -> bool:
        return not self.sees_branches

    @property
    def output_specs(self) -> Sequence[TensorSpec]:
        return self.outputs

    def steps(self) -> Iterator[tuple[str, str]]:
        yield from ((way, f"failed: {reason}") for way, reason in self.failed_ways.items())
        if self.way:
            yield self.way, "used"
        if self.max_error is not None:
            shapes = dict.fromkeys(str(next(iter(each.values()))) for each in self.checked_shapes)
            error = f"largest relative error {self.max_error:.2g}"
            yield "check against PyTorch", f"{error}, at {', '.join(shapes)}"

    def warnings(self, name: str) -> Iterator[str]:
        if self.may_miss_branches:
            yield (
                "torch.export could not export this model, so it was traced with TorchScript, "
                "which keeps only the branches that one example took. Inputs unlike the "
                "evaluation samples may take others."
            )
        if length := self.padded_length:
            yield (
                f"The model exports at one length only. It pads every text to {length} tokens, so "
                "a short one takes as long as a long one, and it fails on a longer text."
            )
        for input_name, shape in self.fixed_shapes.items():
            yield f"The model exports at one size only: {input_name!r} takes only {list(shape)}."


def checked_inputs(export: Artifact) -> list[Arrays]:
    """Return the inputs that matched PyTorch. The first two differ in every dynamic axis."""
    found: dict[str, Arrays] = {}
    if (file := export.model_path.with_suffix(".npz")).exists():
        with np.load(file) as saved:
            for key, array in saved.items():
                number, _, name = key.partition(" ")
                found.setdefault(number, {})[name] = array
    return list(found.values())


def save_checked_inputs(graph: Path, inputs: Sequence[Arrays]) -> None:
    arrays: Any = {f"{i} {name}": x for i, some in enumerate(inputs) for name, x in some.items()}
    np.savez(graph.with_suffix(".npz"), **arrays)


@Registry.register_pass("export")
class Export(Pass):
    result_type = ExportResult
    comes_first = True

    opset: Annotated[int, Field(ge=18, le=23, strict=True)] = 20
    """The ONNX opset of the export. Later passes raise it where they need to."""
    axes: dict[Text, Count] = Field(default_factory=dict)
    """The size of each named axis, for a model that exports only with that axis fixed."""

    def signature_after(self, before: Signature) -> Signature:
        try:
            return FixShapes(axes=self.axes).signature_after(before) if self.axes else before
        except PipelineError as error:
            raise PipelineError(str(error).replace("fix_shapes", self.name)) from None

    def key(self, context: Context) -> Any:
        return [self.opset, self.axes, context.model.fingerprint, code_digest(*TORCH_LIBRARIES)]

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.passes.export.apply import export

        model = run.context.model
        if needs := run.context.runner.needs(model):
            needs.require(model.name, run.context.cache.root)
        with step(f"Exporting {model.name}"):
            # Not the context's signature, in which a later pass may have fixed shapes.
            signature = self.signature_after(model.signature(run.context.cache))
            return export(model, signature, self.opset, run.output)
