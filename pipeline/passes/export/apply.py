"""Writing a model as ONNX, whether it came as a module or as a file."""

from collections.abc import Callable
from pathlib import Path

from pipeline.core.artifact import PassResult
from pipeline.graph.files import load_model, save_model, unlist_weights
from pipeline.graph.roles import output_specs
from pipeline.models.spec import ModelSpec, TorchModel
from pipeline.models.towers import Tower
from pipeline.passes.export import ExportResult
from pipeline.passes.graphs import merged
from pipeline.sessions import session_for
from pipeline.tasks import TASKS
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.rules import ENCODER, MERGED_DECODER
from pipeline_runtime.signature import RunnerName, Signature, TensorSpec

_LOGITS = TensorSpec(
    name="logits", dtype="FLOAT", shape=("batch", "position", "token"), role="token_scores"
)
_MATCHES = TensorSpec(name="logits", dtype="FLOAT", shape=("batch", "text"), role="class_scores")


def export(spec: ModelSpec, signature: Signature, opset: int, target: Path) -> PassResult:
    """Write the graphs that the task's runner calls, in the folder of ``target``."""
    return _EXPORTERS[TASKS[signature.task].runner](spec, signature, opset, target)


def _export_whole(spec: ModelSpec, signature: Signature, opset: int, target: Path) -> PassResult:
    result = _export_graph(spec, spec.load(), signature, opset, target)
    return result.model_copy(update={"outputs": output_specs(load_model(target).graph)})


def _export_generator(
    spec: ModelSpec, signature: Signature, opset: int, target: Path
) -> PassResult:
    from pipeline.passes.export.decoder import export_decoder

    source = spec.load()
    assert isinstance(source, TorchModel)
    if source.module is source.generator:
        result: PassResult = export_decoder(spec.name, source, target)
    else:
        # First, since the encoder's export gives up the weights.
        decoder = export_decoder(spec.name, source, target.with_stem(MERGED_DECODER))
        encoder = _export_graph(spec, source, signature, opset, target.with_stem(ENCODER))
        result = merged(decoder, encoder)
    return result.model_copy(update={"outputs": [_LOGITS]})


def _export_towers(spec: ModelSpec, signature: Signature, opset: int, target: Path) -> PassResult:
    towers = Tower.both(spec, signature).items()
    results = [_export_whole(x, x.own, opset, target.with_stem(graph)) for graph, x in towers]
    whole = merged(*results)
    return whole.model_copy(update={"outputs": [*whole.output_specs, _MATCHES]})


_EXPORTERS: dict[RunnerName, Callable[[ModelSpec, Signature, int, Path], PassResult]] = {
    "single_call": _export_whole,
    "autoregressive": _export_generator,
    "two_towers": _export_towers,
}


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
