"""Writing a model as ONNX, whether it came as a module or as a file."""

from pathlib import Path

from pipeline.core.artifact import PassResult
from pipeline.graph.files import load_model, save_model, unlist_weights
from pipeline.graph.roles import output_specs
from pipeline.models.spec import ModelSpec, TorchModel
from pipeline.models.towers import Tower
from pipeline.passes.export import ExportResult
from pipeline.passes.graphs import merged
from pipeline.sessions import session_for
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.rules import ENCODER, MERGED_DECODER
from pipeline_runtime.signature import Signature, TensorSpec

_LOGITS = TensorSpec(
    name="logits", dtype="FLOAT", shape=("batch", "position", "token"), role="token_scores"
)
_MATCHES = TensorSpec(name="logits", dtype="FLOAT", shape=("batch", "text"), role="class_scores")


def export(spec: ModelSpec, signature: Signature, opset: int, target: Path) -> PassResult:
    if signature.towers:
        return _export_towers(spec, signature, opset, target)
    source = spec.load()
    if isinstance(source, Path) or source.generator is None:
        result: PassResult = _export_graph(spec, source, signature, opset, target)
        return result.model_copy(update={"outputs": output_specs(load_model(target).graph)})
    from pipeline.passes.export.decoder import export_decoder

    if source.module is source.generator:
        result = export_decoder(spec.name, source, target)
    else:
        # First, since the encoder's export gives up the weights.
        decoder = export_decoder(spec.name, source, target.with_stem(MERGED_DECODER))
        encoder = _export_graph(spec, source, signature, opset, target.with_stem(ENCODER))
        result = merged(decoder, encoder)
    return result.model_copy(update={"outputs": [_LOGITS]})


def _export_towers(spec: ModelSpec, signature: Signature, opset: int, target: Path) -> PassResult:
    results, outputs = [], []
    for graph, tower in Tower.both(spec, signature).items():
        file = target.with_stem(graph)
        results.append(_export_graph(tower, tower.load(), tower.own, opset, file))
        outputs += output_specs(load_model(file).graph)
    return merged(*results).model_copy(update={"outputs": [*outputs, _MATCHES]})


def _export_graph(
    spec: ModelSpec, source: TorchModel | Path, signature: Signature, opset: int, target: Path
) -> ExportResult:
    if isinstance(source, Path):
        model = load_model(source)
        unlist_weights(model)
        save_model(model, target)
        try:
            session_for(target, optimize=False)
        except PipelineError as error:
            raise PipelineError(f"model: {error}".replace(str(target), str(source))) from error
        return ExportResult()
    from pipeline.passes.export.from_torch import find_export

    return find_export(spec, source, signature, opset, target)
