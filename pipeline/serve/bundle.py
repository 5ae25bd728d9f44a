"""A finished model with all that running it takes, from an output folder or a package."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from pipeline.core.artifact import MAIN_GRAPH, Precision
from pipeline.core.errors import PipelineError
from pipeline.core.generation import ENCODER
from pipeline.core.signature import Signature
from pipeline.data.options import DataOptions
from pipeline.models.onnx_file import OnnxModel
from pipeline.report.model import Standing
from pipeline.runtime.availability import require_target
from pipeline.runtime.settings import Settings, default_threads
from pipeline.targets import TARGETS

MANIFEST_FILE = "pipeline.json"
HOOK_KINDS = ("pre_process", "dataloader", "post_process")
_Inside = Annotated[str, Field(pattern=r"^(\w+/)?\w[\w.]*$")]


class Manifest(BaseModel, frozen=True):
    """What ``load`` knows of a model. A package stores it, and a run's report implies it."""

    schema_version: Literal[1] = 1
    graphs: dict[str, _Inside]
    """The path of each graph, under its name."""
    processor: Literal[".", "preprocessing"] = "."
    """The folder that holds the processor's files."""
    signature: Signature
    data: dict[str, Any]
    """The fields of the recipe's ``data`` that say how an input is prepared."""
    columns: list[str]
    """The columns of the run's data, where a hook reads them or they were the model's inputs."""
    script: str | None
    """The user script, for messages. It is never run because of this."""
    hooks: dict[str, str]
    """The digest of each hook, under its kind and name."""
    provider: str
    """The one that the model was built for."""
    measured_on: str
    settings: Settings | None
    threads: int | None
    precision: Precision
    standing: Standing


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    trusts_code: bool

    @classmethod
    def of_package(cls, folder: Path, trusts_code: bool) -> Self:
        file = folder / MANIFEST_FILE
        try:
            return cls(folder, Manifest.model_validate_json(file.read_bytes()), trusts_code)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            if place == "schema_version":
                raise PipelineError(
                    f"{file} is from a newer release. Upgrade to read it."
                ) from None
            raise PipelineError(f"{file} is damaged: {place}: {problem['msg']}") from None

    @property
    def graphs(self) -> dict[str, Path]:
        return {name: self.folder / path for name, path in self.manifest.graphs.items()}

    @property
    def model_path(self) -> Path:
        """The graph that inputs are fed to."""
        name = ENCODER if ENCODER in self.graphs else MAIN_GRAPH
        if not (path := self.graphs.get(name, self.folder / f"{name}.onnx")).is_file():
            raise PipelineError(f"{self.folder} holds no {path.name}")
        return path

    @cached_property
    def model(self) -> OnnxModel:
        task, processor = self.manifest.signature.task, self.folder / self.manifest.processor
        return OnnxModel(self.model_path, task, self.trusts_code, processor)

    @cached_property
    def options(self) -> DataOptions:
        return DataOptions.model_validate({**self.manifest.data, "made_up": {}, "labels": "none"})

    @property
    def was_fed_arrays(self) -> bool:
        """Whether the run's data held the model's inputs, prepared in some unknown way."""
        return self.manifest.signature.names[0] in self.manifest.columns

    def settings(self, provider: str | None, threads: int | None) -> Settings:
        """Return the settings that the model was measured under, or others that suit it."""
        own, name = self.manifest.settings, provider or self.manifest.measured_on
        require_target(TARGETS.find(name, "provider"))
        if threads is not None and (type(threads) is not int or threads < 1):
            raise PipelineError(f"threads: expected a whole number above 0, not {threads!r}")
        threads = threads or self.manifest.threads or default_threads()
        if own and own.provider == name:
            return own.model_copy(update={"threads": threads})
        settings = Settings.suiting(name, threads, self.manifest.precision)
        # The model may need its own entries wherever it runs.
        return settings.model_copy(update={"config": (own.config if own else {}) | settings.config})
