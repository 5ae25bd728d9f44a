"""A model that the user has already exported."""

from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from pipeline.cache import read_json
from pipeline.errors import PipelineError, summary
from pipeline.fingerprint import content_digest
from pipeline.models.spec import ModelSpec, class_names
from pipeline.signature import InputSpec, Signature


class OnnxModel(ModelSpec):
    folder: Path

    def __init__(self, path: Path) -> None:
        self.name, self.folder, self._path = str(path), path.parent, path
        try:
            graph = ir.load(path, format="protobuf").graph
        except Exception as error:
            raise PipelineError(f"model: {path} is not an ONNX file: {summary(error)}") from error
        inputs = [value for value in graph.inputs if not value.is_initializer()]
        if not inputs or not graph.outputs:
            raise PipelineError(f"model: {path} has no inputs or no outputs")
        self._inputs = tuple(map(_input_spec, inputs))
        scores = graph.outputs[0].shape
        classes = scores[1] if scores is not None and len(scores) == 2 else None
        self._class_count = classes if isinstance(classes, int) else None
        tensors = (value.const_value for value in graph.initializers.values())
        self._weights = sorted({Path(t.path) for t in tensors if isinstance(t, ir.ExternalTensor)})
        for weights in self._weights:
            if not weights.is_file():
                raise PipelineError(f"model: {path} keeps weights in {weights}, which is missing")

    @cached_property
    def fingerprint(self) -> str:
        return content_digest([self._path, *self._weights, *self.companion_files])

    @property
    def preprocessing_fingerprint(self) -> str:
        return content_digest(self.companion_files)

    def _read_signature(self) -> Signature:
        config = self.folder / "config.json"
        names = class_names(read_json(config).get("id2label")) if config.is_file() else None
        if names and self._class_count not in (None, len(names)):
            names = None  # the config belongs to another model in the same folder
        count = len(names) if names else self._class_count
        return Signature(inputs=self._inputs, class_count=count, class_names=names)

    def load(self) -> Path:
        return self._path


def _input_spec(value: ir.Value) -> InputSpec:
    if not value.shape or value.dtype is None:
        raise PipelineError(f"model: input {value.name!r} must be a tensor with a batch axis")
    shape = [
        axis if isinstance(axis, int) and axis > 0 else str(getattr(axis, "value", None) or "any")
        for axis in value.shape
    ]
    return InputSpec(name=str(value.name), dtype=str(value.dtype.numpy()), shape=tuple(shape))
