"""Applying the passes that learn to a graph, without a whole run."""

import onnx

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.graph.files import load_model
from pipeline.graph.inputs import input_specs
from pipeline.passes.base import Context, PassRun
from pipeline_runtime.signature import Signature
from tests.quantizing import stored


def applied(item, folder, x, *models):
    """Apply a pass after these stages, of which the first is the export. Return what it left."""
    earlier = []
    for index, model in enumerate(models):
        (stage := folder / f"stage{index}").mkdir(parents=True, exist_ok=True)
        onnx.save(model, stage / "model.onnx")
        earlier.append(Artifact(stage.name, stage))
    signature = Signature(inputs=input_specs(load_model(earlier[0].model_path).graph))
    data = stored(folder, [x])
    (folder / "result").mkdir(exist_ok=True)
    context = Context(None, signature, {}, data, Cache(folder / "cache"), data)
    result = item.apply(run := PassRun(context, earlier, folder / "result"))
    written = run.output if run.output.exists() else run.source
    onnx.checker.check_model(written, full_check=True)
    return onnx.load(written), result
