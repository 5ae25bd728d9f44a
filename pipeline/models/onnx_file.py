"""A model that the user has already exported."""

from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from pipeline.cache import read_json
from pipeline.errors import PipelineError, summary
from pipeline.fingerprint import content_digest
from pipeline.graph.files import input_spec
from pipeline.models.architectures import infer_task
from pipeline.models.spec import ModelSpec, class_names
from pipeline.signature import Signature, TaskName


class OnnxModel(ModelSpec):
    folder: Path

    def __init__(self, path: Path, task: TaskName | None) -> None:
        self.name, self.task, self.folder, self._path = str(path), task, path.parent, path
        try:
            graph = ir.load(path, format="protobuf").graph
        except Exception as error:
            raise PipelineError(f"model: {path} is not an ONNX file: {summary(error)}") from error
        inputs = [value for value in graph.inputs if not value.is_initializer()]
        if not inputs or not graph.outputs:
            raise PipelineError(f"model: {path} has no inputs or no outputs")
        self._inputs = tuple(map(input_spec, inputs))
        self._output_shape = tuple(graph.outputs[0].shape or [None])
        tensors = (value.const_value for value in graph.initializers.values())
        self._weights = sorted({Path(t.path) for t in tensors if isinstance(t, ir.ExternalTensor)})
        for weights in self._weights:
            if not weights.is_file():
                raise PipelineError(f"model: {path} keeps weights in {weights}, which is missing")

    @cached_property
    def fingerprint(self) -> str:
        return content_digest([self._path, *self._weights, *self.companion_files])

    def _read_signature(self) -> Signature:
        file = self.folder / "config.json"
        config = read_json(file) if file.is_file() else {}
        rank, last = len(self._output_shape), self._output_shape[-1]
        architecture = next(iter(config.get("architectures") or ()), "")
        width = last if rank == 2 and isinstance(last, int) else None
        task = self.task or infer_task(self._inputs, width, architecture)
        count = last if task == "token-classification" and isinstance(last, int) else width
        names = class_names(config.get("id2label"))
        if names and count not in (None, len(names)):
            names = None  # the config belongs to another model in the same folder
        padding = {"padding": config.get("pad_token_id") or 0}
        return Signature(
            inputs=tuple(
                s.model_copy(update=padding) if s.name == "input_ids" else s for s in self._inputs
            ),
            task=task,
            class_count=len(names) if names else count,
            class_names=names,
        )

    def load(self) -> Path:
        return self._path
