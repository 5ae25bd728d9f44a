"""The manifest, ``pipeline.json``, which holds all that is needed to run a finished model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic_core import ValidationError

from pipeline_runtime.batching import Batching
from pipeline_runtime.errors import PipelineError, suggestion
from pipeline_runtime.modalities.base import InputOptions, ModalityName
from pipeline_runtime.preprocessing.specs import Preprocessing
from pipeline_runtime.records import Check, Record
from pipeline_runtime.sessions.settings import SessionSettings, default_threads
from pipeline_runtime.signature import Signature

MANIFEST_FILE = "pipeline.json"
VERSION = 2
UNFINISHED_PLAN = ".pipeline-staging/plan.json"
"""A file that exists while a run moves its files into place, and stays if it is killed then."""

GraphPath = Annotated[str, Check(pattern=r"^(\w+/)?\w[\w.]*$")]


class Standing(IntEnum):
    """How fit a model is to ship, from the least to the most."""

    FAILED = 0
    MISSED = 1
    """A measured value misses its goal, though chance could explain that."""
    STAND_IN = 2
    """The model was made with the built-in sample, or calibrated on synthetic inputs."""
    UNPROVEN = 3
    PASSED = 4


UNFIT = {
    Standing.FAILED: "failed its goals. See its report",
    Standing.MISSED: "misses a goal, though chance could explain that. Run it on more samples",
    Standing.STAND_IN: "was made with stand-in samples. Run it again with --data",
}


class UserCode(Record, frozen=True):
    """The hooks or the task of a user script, without which the model cannot be run."""

    script: str | None
    """The script's path, for messages only. A script is never run because it is named here."""
    is_shipped: bool
    """Whether the script comes with pipeline, so that the user need not name it."""
    hooks: dict[str, dict[str, Any]]
    """The name and the options of each hook, under its kind."""
    digests: dict[str, str]
    """The digest of each hook when the model was judged, under its kind and name."""


class StoredOptions(Record, InputOptions, frozen=True):
    """The part of the recipe's ``data`` that a manifest keeps."""

    image_column = text_columns = max_length = label_column = None
    prompts = {}


class Manifest(Record, frozen=True):
    schema_version: Literal[2] = 2
    graphs: dict[str, GraphPath]
    """The path of each graph, under its name."""
    batching: Batching
    """Which samples can share a call, as the run found by trying them together and alone."""
    modality: ModalityName
    signature: Signature
    preprocessing: Preprocessing
    processor_folder: Literal[".", "preprocessing"] = "."
    data: StoredOptions
    columns: list[str]
    """The columns of the run's data, where a hook reads them or they were the model's inputs."""
    code: UserCode | None
    measured_on: str
    sessions: dict[str, SessionSettings]
    """The settings for each provider. A count of 0 threads stands for one on each core."""
    subfolders: tuple[Annotated[str, Check(pattern=r"^\w[\w.-]*$")], ...] = ()
    """The providers that have a model of their own, in a subfolder of that name."""
    precision: str
    standing: Standing

    @property
    def was_fed_arrays(self) -> bool:
        """Whether the run's data held the model's inputs, prepared in some unknown way."""
        return self.signature.names[0] in self.columns

    def settings(self, provider: str | None, threads: int | None) -> SessionSettings:
        """Return the settings that the model was measured under, or those for another provider."""
        if (name := provider or self.measured_on) not in self.sessions:
            raise PipelineError(
                f"provider: {name!r} is not valid. {suggestion(name, self.sessions)}"
            )
        if threads is not None and (type(threads) is not int or threads < 1):
            raise PipelineError(f"threads: expected a whole number above 0, not {threads!r}")
        own = self.sessions[name]
        return own.model_copy(update={"threads": threads or own.threads or default_threads()})


@dataclass(frozen=True)
class Bundle:
    """A finished model: an output folder or a package, and its manifest."""

    folder: Path
    manifest: Manifest
    unsaved: Mapping[str, str] = field(default_factory=dict)
    """The texts of the files that an earlier release did not write."""

    @property
    def graphs(self) -> dict[str, Path]:
        paths = {name: self.folder / path for name, path in self.manifest.graphs.items()}
        for path in (path for path in paths.values() if not path.is_file()):
            raise PipelineError(f"{self.folder} holds no {path.name}")
        return paths

    def read(self, name: str) -> str:
        """Return the text of one of the processor's files."""
        path = self.folder / self.manifest.processor_folder / name
        return self.unsaved.get(name) or path.read_text("utf-8")


def read_bundle(folder: Path, provider: str | None) -> Bundle | None:
    """Return the folder's bundle, or ``None`` if it must be migrated or completed first."""
    if not folder.is_dir():
        raise PipelineError(f"{folder} is not a folder. Name an output folder or a package.")
    if not (file := folder / MANIFEST_FILE).is_file() or (folder / UNFINISHED_PLAN).exists():
        return None
    try:
        manifest = Manifest.model_validate_json(file.read_bytes())
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["loc"] == ("schema_version",) and type(version := problem["input"]) is int:
            if version < VERSION:
                return None
            raise PipelineError(f"{file} is from a newer release. Upgrade to read it.") from None
        place = ".".join(map(str, problem["loc"])) or "its content"
        raise PipelineError(f"{file} is damaged: {place}: {problem['msg']}") from None
    if provider and provider in manifest.subfolders:
        return read_bundle(folder / provider, None)
    return Bundle(folder, manifest)
