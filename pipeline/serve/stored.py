"""What an output folder holds of the run that wrote it."""

import re
from collections.abc import Mapping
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
from pipeline.serve.bundle import HOOK_KINDS, Bundle, Manifest
from pipeline.serve.script import shipped
from pipeline.targets import TARGETS

_GRAPH = re.compile(r"\w+\.onnx")
_PREPARING = {*HOOK_KINDS, "prompts", "max_length", "text_columns", "image_column", "label_column"}
UNFIT = {
    Standing.FAILED: "failed its goals. See its report",
    Standing.MISSED: "misses a goal, though chance could explain that. Run it on more samples",
    Standing.STAND_IN: "was made with stand-in samples. Run it again with --data",
}


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    report: Report

    @classmethod
    def read(cls, folder: Path, provider: str | None) -> Self:
        """Another provider's own model is in its subfolder."""
        if not folder.is_dir():
            raise PipelineError(f"{folder} is not a folder. Name an output folder or a package.")
        report = read_report(folder)
        if provider in report.other_providers and provider in TARGETS:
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

    def bundle(self, trusts_code: bool) -> Bundle:
        report, recipe, execution = self.report, self.recipe, self.report.execution
        graphs = {Path(name).stem: name for name in report.files if _GRAPH.fullmatch(name)}
        signature, columns = self._signature(graphs), report.data.columns
        has_hook = recipe.data.pre_process is not None
        hooks = report.provenance.hooks if report.provenance else {}
        manifest = Manifest(
            graphs=graphs,
            signature=signature,
            data=recipe.data.model_dump(mode="json", include=_PREPARING, exclude_defaults=True),
            columns=[name for name in columns if has_hook or name in signature.names],
            script=recipe.user_script,
            hooks={name: x for name, x in hooks.items() if name.startswith(HOOK_KINDS)},
            provider=report.provider,
            measured_on=execution.measured_on if execution else report.provider,
            settings=execution.settings if execution else None,
            threads=recipe.threads,
            precision=report.stages[-1].precision,
            standing=report.standing,
        )
        return Bundle(self.folder, manifest, trusts_code)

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
