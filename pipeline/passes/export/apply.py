"""Writing a model as ONNX, whether it came as a module or as a file."""

from pathlib import Path

from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from pipeline.core.errors import PipelineError
from pipeline.core.memory import discard, release_memory
from pipeline.core.signature import Signature
from pipeline.graph.files import load_model, save_model
from pipeline.models.spec import ModelSpec
from pipeline.passes.export import ExportResult
from pipeline.runtime.session import Session


def export(spec: ModelSpec, signature: Signature, opset: int, target: Path) -> ExportResult:
    source = spec.load()
    if isinstance(source, Path):
        model = load_model(source)
        # Older exporters list weights as inputs, which hides that they are constant.
        RemoveInitializersFromInputsPass()(model)
        model.ir_version = max(model.ir_version, 4)
        save_model(model, target)
        try:
            Session(target, optimize=False)
        except PipelineError as error:
            raise PipelineError(f"model: {error}".replace(str(target), str(source))) from error
        return ExportResult()
    from pipeline.passes.export.from_torch import export_module, verify

    checks = export_module(source, signature, opset, target)
    if spec.loads_anew:
        # The exporter never lets go of the weights. These can be loaded again from their files.
        for weight in source.module.parameters():
            discard(weight.detach().numpy())
    del source
    release_memory()
    return verify(checks, Session(target, optimize=False))
