"""An output folder with its report, and the migration of folders that earlier releases wrote."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from pipeline.compat.shim import any_script
from pipeline.core.artifact import MODEL_FILE, Artifact, Precision
from pipeline.core.fingerprint import content_digest
from pipeline.core.verbosity import quiet_libraries
from pipeline.data.labels.matching import imagenet_names
from pipeline.evaluate.roles import with_roles
from pipeline.graph.files import load_model
from pipeline.graph.roles import output_specs
from pipeline.models.describing import UNDESCRIBED, Description
from pipeline.models.onnx_file import OnnxModel
from pipeline.recipe.load import shipped, stored_recipe
from pipeline.recipe.schema import Recipe
from pipeline.report.folder import read_report
from pipeline.report.manifest import Serving, assembled, graphs_of, manifest_of
from pipeline.report.model import Report
from pipeline.serve.script import script_for
from pipeline.sessions import Settings
from pipeline.targets import TARGETS
from pipeline.tasks import TASKS
from pipeline_runtime.errors import PipelineError, failing_as
from pipeline_runtime.generation.rules import ENCODER, MAIN_GRAPH
from pipeline_runtime.manifest import MANIFEST_FILE, Bundle, GraphPath, Standing, read_bundle
from pipeline_runtime.signature import Signature


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    report: Report

    @classmethod
    def read(cls, folder: Path, provider: str | None) -> Self:
        """Read a run, or the run in its subfolder if the provider has a model of its own."""
        if not folder.is_dir():
            raise PipelineError(f"{folder} is not a folder. Name an output folder.")
        report = read_report(folder)
        if provider and provider in report.other_providers and provider.isidentifier():
            folder, report = folder / provider, report.other_providers[provider]
        return cls(folder, report)

    @cached_property
    def recipe(self) -> Recipe:
        return stored_recipe(self.report.recipe, {})

    @property
    def fits_processor(self) -> bool:
        """Whether the model's own processor prepares inputs as the run did."""
        if (fits := self.report.data.fits_processor) is not None:
            return fits
        # An older report does not say. The shipped scripts use the processor as it is.
        data = self.recipe.data
        return not (data.pre_process or data.dataloader) or bool(shipped(self.recipe.user_script))

    def bundle(self, script: Path | None, trusts_code: bool) -> Bundle:
        """Return the folder's bundle. If it has no manifest, its report and its files imply one."""
        report = self.report
        if MANIFEST_FILE in report.files and (bundle := read_bundle(self.folder, None)):
            return bundle
        needs = _users_own(report.task, report.provider)
        with any_script(script_for(self.folder, needs, self.recipe.user_script, script)):
            signature = self._signature(graphs := graphs_of(report))
            found = _description(self.folder, graphs, signature, ".", trusts_code)
            return Bundle(
                self.folder,
                manifest_of(
                    report,
                    signature,
                    Serving(found.spec, is_script_shipped=bool(shipped(self.recipe.user_script))),
                ),
                found.files,
            )

    def _signature(self, graphs: Mapping[str, str]) -> Signature:
        path = self.folder / graphs.get(ENCODER, MODEL_FILE)
        if not path.is_file():
            raise PipelineError(f"{self.folder} holds a report, but no {path.name}")
        signature = self.report.signature or self._signature_in_graph(path)
        if signature.first_output == "detections" and "head" not in signature.model_fields_set:
            head = OnnxModel(path, self.report.task, False).head
            signature = signature.model_copy(update={"head": head})
        if signature.class_names or self.report.data.label_match != "synset":
            return signature
        names = imagenet_names(signature, self.recipe.data)
        return signature.model_copy(update={"class_names": names})

    def _signature_in_graph(self, path: Path) -> Signature:
        """Read the signature of a folder whose report has none."""
        signature = OnnxModel(path, self.report.task, False).uncached_signature()
        labels = self.report.samples.labels if self.report.samples else []
        classes = len({label for label in labels if isinstance(label, int)})
        found = output_specs(load_model(path).graph)
        return with_roles(signature, found, self.recipe.outputs, classes)

    def require_judged_model(self) -> None:
        files, provenance = Artifact("", self.folder).model_files, self.report.provenance
        judged = [file for file in files if file.name in self.report.files]
        if provenance and content_digest(judged) != provenance.model:
            raise PipelineError(
                f"the model in {self.folder} is not the one that its report judged. Run it again."
            )


class _FirstManifest(BaseModel):
    """Version 1, which only packages had."""

    graphs: dict[str, GraphPath]
    processor: Literal[".", "preprocessing"]
    signature: Signature
    data: dict[str, Any]
    columns: list[str]
    script: str | None
    hooks: dict[str, str]
    provider: str
    measured_on: str
    settings: Settings | None
    threads: int | None
    precision: Precision
    standing: Standing


def migrated(folder: Path, provider: str | None, script: Path | None, trusts_code: bool) -> Bundle:
    """Return the bundle of a folder that has no current manifest, without writing one."""
    if (folder / "report.json").exists() or not (folder / MANIFEST_FILE).is_file():
        return StoredRun.read(folder, provider).bundle(script, trusts_code)
    with failing_as(f"{folder / MANIFEST_FILE} is damaged"):
        old = _FirstManifest.model_validate_json((folder / MANIFEST_FILE).read_bytes())
    with any_script(
        script_for(folder, _users_own(old.signature.task, old.provider), old.script, script)
    ):
        found = _description(folder, old.graphs, old.signature, old.processor, trusts_code)
        fields = {name: x for name, x in old if name not in ("processor", "provider")}
        manifest = assembled(
            Serving(found.spec, is_script_shipped=bool(shipped(old.script))),
            processor_folder=old.processor,
            **fields,
        )
    return Bundle(folder, manifest, found.files)


def _users_own(task: str, provider: str) -> list[str]:
    return [name for name, known in ((task, TASKS), (provider, TARGETS)) if name not in known]


def _description(
    folder: Path, graphs: Mapping[str, str], signature: Signature, inside: str, trusts_code: bool
) -> Description:
    path = folder / graphs.get(ENCODER, graphs.get(MAIN_GRAPH, MODEL_FILE))
    try:
        with quiet_libraries():
            model = OnnxModel(path, signature.task, trusts_code, folder / inside)
            return model.uncached_description(signature).beside(
                {file.name: file for file in model.companion_files}
            )
    except PipelineError:
        # Arrays need no processor, so its error waits for an input that does.
        return UNDESCRIBED
