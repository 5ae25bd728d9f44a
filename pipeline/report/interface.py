"""What a final graph takes and gives, and the Python that sets its session up."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache, read_json, write_json
from pipeline.core.fingerprint import code_digest
from pipeline.core.requirements import Requirements
from pipeline.sessions import Settings
from pipeline_runtime.sessions.settings import LEVELS


@dataclass(frozen=True)
class Interface:
    input_types: dict[str, str]
    outputs: list[str]
    shapes: dict[str, list[int]]
    """The shapes of the inputs and outputs, with 0 for a free axis."""
    metadata: list[str]
    has_loops: bool
    is_convolutional: bool
    cuda_graphs: int
    """For how many shapes the runs of all the model's graphs can be replayed."""
    requirements: Requirements
    """What all the model's graphs need together."""


def interface_of(final: Artifact, cache: Cache) -> Interface:
    """Describe a model's interface. It is cached, so that a repeated run need not import onnx."""

    def build(folder: Path) -> None:
        import onnx

        from pipeline.graph.capture import cuda_graphs
        from pipeline.graph.files import load_model
        from pipeline.graph.operators import is_convolutional
        from pipeline.graph.requirements import requirements

        model = onnx.load(final.model_path, load_external_data=False)
        graph, in_numpy = model.graph, onnx.helper.tensor_dtype_to_np_dtype
        tensors = {x.name: x.type.tensor_type for x in (*graph.input, *graph.output)}
        models = [load_model(path) for path in final.graphs.values()]
        fields = [
            {x.name: in_numpy(tensors[x.name].elem_type).name for x in graph.input},
            [value.name for value in graph.output],
            {name: [axis.dim_value for axis in x.shape.dim] for name, x in tensors.items()},
            [entry.key for entry in model.metadata_props],
            any(node.op_type == "Loop" for node in graph.node),
            all(is_convolutional(x.graph) for x in models),
            min(map(cuda_graphs, models)),
            requirements(models).model_dump(),
        ]
        write_json(folder / "interface.json", fields)

    entry = cache.entry("interface", [final.key, code_digest()], build, quiet=True)
    fields = read_json(entry / "interface.json")
    fields[-1] = Requirements(**fields[-1])
    return Interface(*fields)


def quoted(names: str | list[str]) -> str:
    return json.dumps(names, ensure_ascii=False)


def session_setup(settings: Settings, with_threads: bool) -> Iterator[str]:
    if not settings.target.runs_anywhere:
        yield "ort.preload_dlls()"
    yield "options = ort.SessionOptions()"
    if with_threads:
        yield f"options.intra_op_num_threads = {settings.threads}"
    if settings.optimization != "all":
        level = LEVELS[settings.optimization]
        yield f"options.graph_optimization_level = ort.GraphOptimizationLevel.{level}"
    for key, value in settings.config.items():
        yield f"options.add_session_config_entry({quoted(key)}, {quoted(value)})"
    if settings.parallel:
        yield "options.execution_mode = ort.ExecutionMode.ORT_PARALLEL"
