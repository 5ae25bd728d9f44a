"""What an output folder holds of the run that wrote it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from pipeline.core.artifact import MODEL_FILE, Artifact
from pipeline.core.errors import PipelineError
from pipeline.core.fingerprint import content_digest
from pipeline.core.generation import ENCODER
from pipeline.core.signature import Signature
from pipeline.data.labels.matching import imagenet_names
from pipeline.evaluate.roles import with_roles
from pipeline.graph.files import load_model
from pipeline.graph.roles import output_specs
from pipeline.models.onnx_file import OnnxModel
from pipeline.recipe.load import stored_recipe
from pipeline.recipe.schema import Recipe
from pipeline.report.folder import read_report
from pipeline.report.model import Report, Standing
from pipeline.runtime.availability import require_target
from pipeline.runtime.settings import Settings, default_threads
from pipeline.targets import TARGETS

UNFIT = {
    Standing.FAILED: "failed its goals. See its report",
    Standing.MISSED: "misses a goal, though chance could explain that. Run it on more samples",
    Standing.STAND_IN: "was made with stand-in samples. Run it again with --data",
}


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    report: Report
    trusts_code: bool

    @classmethod
    def read(cls, folder: Path, provider: str | None, trusts_code: bool) -> Self:
        """Another provider's own model is in its subfolder."""
        if not folder.is_dir():
            raise PipelineError(f"{folder} is not a folder. Name a run's output folder.")
        report = read_report(folder)
        if provider in report.other_providers and provider in TARGETS:
            folder, report = folder / provider, report.other_providers[provider]
        return cls(folder, report, trusts_code)

    @property
    def graphs(self) -> dict[str, Path]:
        return Artifact("", self.folder).graphs

    @property
    def model_path(self) -> Path:
        """The graph that inputs are fed to."""
        name = f"{ENCODER}.onnx" if f"{ENCODER}.onnx" in self.report.files else MODEL_FILE
        if not (path := self.folder / name).is_file():
            raise PipelineError(f"{self.folder} holds a report, but no {name}")
        return path

    @cached_property
    def recipe(self) -> Recipe:
        return stored_recipe(self.report.recipe, {})

    @cached_property
    def model(self) -> OnnxModel:
        return OnnxModel(self.model_path, self.report.task, self.trusts_code)

    @property
    def signature(self) -> Signature:
        signature = self.report.signature or self._signature_in_graph()
        if signature.class_names or self.report.data.label_match != "synset":
            return signature
        names = imagenet_names(signature, self.recipe.data)
        return signature.model_copy(update={"class_names": names})

    def _signature_in_graph(self) -> Signature:
        """For a folder of an earlier release."""
        signature = self.model.uncached_signature()
        labels = self.report.samples.labels if self.report.samples else []
        classes = len({label for label in labels if isinstance(label, int)})
        found = output_specs(load_model(self.model_path).graph)
        return with_roles(signature, found, self.recipe.outputs, classes)

    def settings(self, provider: str | None, threads: int | None) -> Settings:
        execution = self.report.execution
        name = provider or (execution.measured_on if execution else self.report.provider)
        require_target(TARGETS.find(name, "provider"))
        if threads is not None and (type(threads) is not int or threads < 1):
            raise PipelineError(f"threads: expected a whole number above 0, not {threads!r}")
        threads = threads or self.recipe.threads or default_threads()
        if execution and execution.settings.provider == name:
            return execution.settings.model_copy(update={"threads": threads})
        settings = Settings.suiting(name, threads, self.report.stages[-1].precision)
        # The model may need them wherever it runs.
        own = execution.settings.config if execution else {}
        return settings.model_copy(update={"config": own | settings.config})

    def require_judged_model(self) -> None:
        files, provenance = Artifact("", self.folder).model_files, self.report.provenance
        judged = [file for file in files if file.name in self.report.files]
        if provenance and content_digest(judged) != provenance.model:
            raise PipelineError(
                f"the model in {self.folder} is not the one that its report judged. Run it again."
            )

    def doubts(self) -> Iterator[str]:
        if reason := UNFIT.get(self.report.standing):
            yield f"The model in {self.folder} {reason}."
