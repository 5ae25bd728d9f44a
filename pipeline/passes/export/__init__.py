"""The plain fp32 ONNX model, which is the reference for every measurement."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from pipeline.core.artifact import PassResult
from pipeline.core.fingerprint import code_digest
from pipeline.core.progress import step
from pipeline.core.signature import TensorSpec
from pipeline.hooks.registry import Registry
from pipeline.models.spec import TORCH_LIBRARIES
from pipeline.passes.base import Context, Pass, PassRun


class ExportResult(PassResult, frozen=True):
    max_error: float | None = None
    """Against PyTorch. ``None`` for a model that came as an ONNX file."""
    checked_shapes: list[dict[str, list[int]]] = Field(default_factory=list)
    outputs: list[TensorSpec] = Field(default_factory=list)

    @property
    def output_specs(self) -> Sequence[TensorSpec]:
        return self.outputs

    def steps(self) -> Iterator[tuple[str, str]]:
        if self.max_error is not None:
            yield "check against PyTorch", f"largest relative error {self.max_error:.2g}"


@Registry.register_pass("export")
class Export(Pass):
    result_type = ExportResult
    comes_first = True

    opset: Annotated[int, Field(ge=18, le=23, strict=True)] = 20
    """The ONNX opset of the export. Later passes raise it where they need to."""

    def key(self, context: Context) -> Any:
        return [self.opset, context.model.fingerprint, code_digest(*TORCH_LIBRARIES)]

    def apply(self, run: PassRun) -> PassResult:
        from pipeline.graph.files import load_model
        from pipeline.graph.roles import output_specs
        from pipeline.passes.export.apply import export

        model = run.context.model
        with step(f"Exporting {model.name}"):
            # The model's own signature: the context's may have fixed shapes.
            result = export(model, model.signature(run.context.cache), self.opset, run.output)
        return result.model_copy(update={"outputs": output_specs(load_model(run.output).graph)})
