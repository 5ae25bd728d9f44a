"""A transformers, sentence-transformers, peft or timm folder, local or downloaded from the hub."""

import inspect
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.core.cache import Cache
from pipeline.core.fingerprint import content_digest, digest
from pipeline.models.architectures import output_kind, task_of_folder
from pipeline.models.audio import extractor_in_folder
from pipeline.models.checkpoints import Checkpoint
from pipeline.models.configs import weight_files
from pipeline.models.hub import download as download
from pipeline.models.images import ImageProcessor, processor_in_folder
from pipeline.models.large import float32_bytes
from pipeline.models.loader import Loader
from pipeline.models.saved import read_saved
from pipeline.models.sentence.drop_in import Files, as_text, with_modules
from pipeline.models.spec import COMPANION_FILES, ModelSpec, TorchModel, class_names, input_specs
from pipeline.models.text import load_tokenizer
from pipeline.models.towers import with_towers
from pipeline.models.zoo.registry import Pretrained
from pipeline.tasks import TASKS
from pipeline.tasks.base import Task
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.signature import OutputKind, Signature

_GENERATION = "generation_config.json"


class PretrainedModel(ModelSpec):
    folder: Path
    loads_anew = True

    def __init__(
        self,
        name: str,
        folder: Path,
        task: str | None,
        checkpoint: Checkpoint | None,
        declared: Pretrained,
        trusts_code: bool,
    ) -> None:
        self.name, self.folder, self.task, self.trusts_code = name, folder, task, trusts_code
        self._checkpoint, self._declared = checkpoint, declared
        # A task with no class of its own is loaded by the class that the config names.
        self._named = TASKS[task] if task and TASKS[task].hub_task else None
        saved = read_saved(name, folder, checkpoint is None, trusts_code)
        if saved.sentence and self._named and self._named.hub_task != saved.sentence.hub_task:
            saved = replace(saved, sentence=None)
        self._saved = saved

    @cached_property
    def _task(self) -> Task:
        """The task that loads the model. This imports torch, so a repeated run must not ask."""
        return task_of_folder(self.name, self._saved, self._named)

    @cached_property
    def _loader(self) -> Loader:
        return Loader(self.name, self._saved, self._task, self._checkpoint, self.trusts_code)

    @property
    def config(self) -> Any:
        return self._loader.config

    @cached_property
    def fingerprint(self) -> str:
        saved, checkpoint = self._saved, self._checkpoint
        base = checkpoint.fingerprint if checkpoint else content_digest(weight_files(saved.base))
        adapter = saved.adapter and content_digest(saved.adapter.files)
        tasks = [self._named] if self._named else [t for t in TASKS.values() if t.hub_task]
        interface = [self._declared.inputs, self._declared.outputs, [t.fingerprint for t in tasks]]
        return digest([self.preprocessing_fingerprint, base, adapter, *interface])

    @property
    def float32_bytes(self) -> int:
        return float32_bytes(self.name, self._saved.base)

    @property
    def companion_files(self) -> list[Path]:
        saved = self._saved
        files = {name: saved.processor / name for name in COMPANION_FILES}
        # A checkpoint has its own way of generating, even where the tokenizer is its parent's.
        places = (place / _GENERATION for place in (self.folder, saved.base, saved.processor))
        files[_GENERATION] = next(filter(Path.is_file, places), files[_GENERATION])
        files["config.json"] = saved.config_file
        return [*filter(Path.is_file, files.values())]

    @cached_property
    def preprocessing_fingerprint(self) -> str:
        saved = self._saved
        folders = sorted({self.folder, saved.base}) if self.trusts_code else []
        code = [file for folder in folders for file in sorted(folder.glob("*.py"))]
        modules = saved.sentence.files if saved.sentence else []
        return content_digest([*self.companion_files, *modules, *code])

    @cached_property
    def image_processor(self) -> ImageProcessor | None:
        return processor_in_folder(self._saved.processor, self.trusts_code, self._saved.config)

    @cached_property
    def audio_processor(self) -> Any:
        return extractor_in_folder(self._saved.processor, self.trusts_code)

    @cached_property
    def tokenizer(self) -> Any:
        saved = self._saved
        return load_tokenizer(saved.processor, saved.config, saved.sentence, self.trusts_code)

    def output_files(self, cache: Cache) -> Files:
        def write_config(folder: Path) -> None:
            (folder / "config.json").write_text(as_text(self._loader.adapted_config), "utf-8")

        files: Files = {file.name: file for file in self.companion_files}
        if self._saved.adapter:
            entry = cache.entry("config", self.fingerprint, write_config, quiet=True)
            files["config.json"] = entry / "config.json"
        return with_modules(files, self._saved.sentence) if self._saved.sentence else files

    def _example(self) -> dict[str, Any]:
        import torch

        usual = self._task.modality.example(self, torch.Generator().manual_seed(0))
        if self._task.runner == "autoregressive":
            usual.pop("token_type_ids", None)
        if "input_ids" in usual and "token_type_ids" in self._declared.inputs:
            usual["token_type_ids"] = usual["input_ids"] * 0
        if unknown := [name for name in self._declared.inputs if name not in usual]:
            raise PipelineError(
                f"model: {self.name} takes {listing(usual)}, not {listing(unknown)}"
            )
        return {name: usual[name] for name in self._declared.inputs} or usual

    def takes(self, name: str) -> bool:
        from transformers import MODEL_MAPPING

        kind = MODEL_MAPPING.get(type(self.config), None) or self._loader.transformer()
        kind = kind[0] if isinstance(kind, tuple) else kind  # Funnel has two
        return name in inspect.signature(kind.forward).parameters

    def _read_signature(self) -> Signature:
        if self.task and TASKS[self.task].runner != self._task.runner:
            raise PipelineError(
                f"task: {self.name} is a model for {self._task.name!r}, and cannot be run for "
                f"{self.task!r}. Leave task out."
            )
        inputs = self._task.modality.input_specs(input_specs(self._example(), self.config), self)
        signature = Signature(inputs=inputs, task=self.task or self._task.name)
        if self._task.runner == "two_towers":
            return with_towers(signature, self)
        return self._task.with_classes(signature, self._classes)

    def _classes(self) -> tuple[int, tuple[str, ...] | None, OutputKind]:
        config = self.config
        count, names = config.num_labels, class_names(config.id2label)
        if self._saved.sentence and self._saved.sentence.later:  # those modules are the head
            model = self.load()
            count, names = next(iter(model.call(model.example).values())).shape[-1], None
        return count, names, output_kind([count], True, getattr(config, "problem_type", None))

    def load(self) -> TorchModel:
        example = self._example()
        module, outputs = self._loader.whole(lambda: self.tokenizer)
        if self._task.runner == "autoregressive":
            first = module.get_encoder() if self.config.is_encoder_decoder else module
            return TorchModel(first, example, outputs, generator=module)
        return TorchModel(module, example, lambda output: self._renamed(outputs(output)))

    def _renamed(self, outputs: dict[str, Any]) -> dict[str, Any]:
        own = self._declared.outputs
        if len(own) > len(outputs):
            raise PipelineError(f"model: {self.name} has too few outputs to name {listing(own)}")
        return dict(zip([*own, *list(outputs)[len(own) :]], outputs.values(), strict=True))
