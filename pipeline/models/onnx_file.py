"""A model that the user has already exported."""

from functools import cached_property
from pathlib import Path

from pipeline.core.fingerprint import content_digest, digest
from pipeline.graph.files import external_files, load_model, unlist_weights
from pipeline.graph.inputs import input_specs
from pipeline.graph.noise import is_random
from pipeline.graph.roles import classes_in, first_shape
from pipeline.models.architectures import infer_task, map_facts, output_kind
from pipeline.models.configs import loading, read_config
from pipeline.models.detectors import Detector
from pipeline.models.images import ImageProcessor, processor_in_folder
from pipeline.models.spec import ModelSpec, class_names
from pipeline.tasks import TASKS
from pipeline_runtime.errors import PipelineError, failing_as
from pipeline_runtime.signature import Signature


class OnnxModel(ModelSpec):
    folder: Path
    is_pytorch = False

    def __init__(
        self, path: Path, task: str | None, trusts_code: bool, folder: Path | None = None
    ) -> None:
        """Read the file. Give ``folder`` if its config and processor files are not beside it."""
        self.name, self.task, self._path = str(path), task, path
        self.folder, self.trusts_code = folder or path.parent, trusts_code
        with failing_as(f"model: {path} is not an ONNX file"):
            model = load_model(path)
        graph = model.graph
        unlist_weights(model)
        if not graph.inputs or not graph.outputs:
            raise PipelineError(f"model: {path} has no inputs or no outputs")
        self._inputs, self._is_random = input_specs(graph), is_random(model)
        self._output_shape, self._classes = first_shape(graph), classes_in(graph)
        self._is_float = not (kind := graph.outputs[0].dtype) or kind.is_floating_point()
        self._detector = Detector.read(model, self._inputs[0])
        self._weights = external_files(model, path)

    @cached_property
    def fingerprint(self) -> str:
        return digest(
            [content_digest([self._path, *self._weights]), self.preprocessing_fingerprint]
        )

    @property
    def _is_detector(self) -> bool:
        return (
            TASKS[self.task].fits_output("detections")
            if self.task
            else self._detector.is_recognized
        )

    @property
    def head(self) -> str | None:
        return self._detector.head if self._is_detector else None

    @cached_property
    def image_processor(self) -> ImageProcessor | None:
        own = processor_in_folder(self.folder, self.trusts_code)
        return own or (self._detector.letterbox if self._is_detector else None)

    def _read_signature(self) -> Signature:
        config = read_config(self.folder / "config.json")
        architecture = next(iter(config.get("architectures") or ()), "")
        task = self.task or infer_task(self._inputs, self._output_shape, architecture, self)
        count = TASKS[task].class_count(self._output_shape)
        with loading(f"id2label in {self.folder / 'config.json'}"):
            names = class_names(config.get("id2label")) or self._classes
        kind = output_kind(self._output_shape[1:], self._is_float, config.get("problem_type"))
        if self._is_detector:
            kind, names = "detections", self._detector.class_names or names
            count = self._detector.class_count or len(config.get("id2label") or ()) or None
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
            is_random=self._is_random,
            first_output=kind,
            head=self.head,
            **map_facts(self._inputs, self._output_shape, self._is_float),
        )

    def load(self) -> Path:
        return self._path
