"""Writing a model as ONNX, whether it came as a module or as a file."""

from pathlib import Path

from pipeline.core.errors import PipelineError
from pipeline.core.signature import Signature
from pipeline.graph.files import load_model, save_model, unlist_weights
from pipeline.models.spec import ModelSpec
from pipeline.passes.export import ExportResult
from pipeline.runtime.session import Session


def export(spec: ModelSpec, signature: Signature, opset: int, target: Path) -> ExportResult:
    source = spec.load()
    if isinstance(source, Path):
        model = load_model(source)
        unlist_weights(model)
        save_model(model, target)
        try:
            Session(target, optimize=False)
        except PipelineError as error:
            raise PipelineError(f"model: {error}".replace(str(target), str(source))) from error
        return ExportResult()
    from pipeline.passes.export.from_torch import find_export

    return find_export(spec, source, signature, opset, target)
