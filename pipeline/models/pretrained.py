"""A Hugging Face or timm model folder, local or downloaded from the hub."""

import inspect
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.core.errors import PipelineError, listing
from pipeline.core.fingerprint import content_digest, digest
from pipeline.core.signature import Signature
from pipeline.core.verbosity import is_verbose, quiet_streams
from pipeline.models.architectures import output_kind, task_of_class
from pipeline.models.checkpoints import Checkpoint
from pipeline.models.configs import loading, read_config
from pipeline.models.spec import COMPANION_FILES, ModelSpec, TorchModel, class_names, input_specs
from pipeline.models.text import sentence_encoder, sentence_pooling
from pipeline.models.zoo.registry import Pretrained
from pipeline.tasks import TASKS

_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")


def download(
    hub_id: str, with_weights: bool = True, revision: str | None = None, with_code: bool = False
) -> Path:
    """Fetch the configs and one copy of the weights; repositories often hold several."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    configs = [*COMPANION_FILES, "*.index.json", "modules.json", "*Pooling/config.json"]
    configs += ["*.py"] if with_code else []
    with nullcontext() if is_verbose() else disable_progress_bars():
        for weights in _WEIGHT_PATTERNS:
            wanted = [*configs, weights] if with_weights else configs
            folder = Path(snapshot_download(hub_id, revision=revision, allow_patterns=wanted))
            if not with_weights or any(folder.glob(weights)):
                break
    return folder


class PretrainedModel(ModelSpec):
    folder: Path
    task: str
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
        self._inputs, self._outputs = declared.inputs, declared.outputs
        self.trusts_code = trusts_code
        self.name, self.folder, self._checkpoint = name, folder, checkpoint
        self._weights = sorted(p for pattern in _WEIGHT_PATTERNS for p in folder.glob(pattern))
        if not (config := read_config(folder / "config.json")):
            raise PipelineError(f"model: no readable config.json in {name}")
        if not self._weights and not checkpoint:
            raise PipelineError(f"model: {name} holds no weights ({listing(_WEIGHT_PATTERNS)})")
        # A task with no class of its own is loaded by the class that the config names.
        has_own_class = not task or not TASKS[task].takes_any_input
        self._task = TASKS[self._choose_task(task if has_own_class else None, config)]
        self.task = task or self._task.name
        self._pooling = sentence_pooling(folder) if self._task.role == "embedding" else None

    def _choose_task(self, named: str | None, config: dict[str, Any]) -> str:
        architecture = next(iter(config.get("architectures") or ()), "model of unknown class")
        loadable = {name: task for name, task in TASKS.items() if task.head is not None}
        declared = (
            name for name, task in loadable.items() if task.fits_folder(self.folder, config)
        )
        name = named or next(declared, None) or task_of_class(architecture) or ""
        # Every bare encoder has a class without a head, whatever it encodes.
        if name not in loadable or not (loadable[name].head or "vocab_size" in config):
            raise PipelineError(
                f"task: {self.name} is a {architecture}. Hub ids and folders can be used for "
                f"{listing(loadable, limit=20)}, with embeddings of text only. Name one of those, "
                "or bring the model as an .onnx file or with model_zoo.register."
            )
        return name

    @cached_property
    def fingerprint(self) -> str:
        own = self._checkpoint.fingerprint if self._checkpoint else content_digest(self._weights)
        interface = [self._task.fingerprint, self._pooling, self._inputs, self._outputs]
        return digest([self.preprocessing_fingerprint, own, *interface])

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        with loading(self.name):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trusts_code)

    def _example(self) -> dict[str, Any]:
        import torch

        usual = self._task.modality.example(self, torch.Generator().manual_seed(0))
        if "input_ids" in usual and "token_type_ids" in self._inputs:
            usual["token_type_ids"] = usual["input_ids"] * 0
        if unknown := [name for name in self._inputs if name not in usual]:
            raise PipelineError(
                f"model: {self.name} takes {listing(usual)}, not {listing(unknown)}"
            )
        return {name: usual[name] for name in self._inputs} or usual

    def takes(self, name: str) -> bool:
        from transformers import MODEL_MAPPING

        kind = MODEL_MAPPING.get(type(self.config), None) or self._loaded()
        return name in inspect.signature(kind.forward).parameters

    def _read_signature(self) -> Signature:
        classifies = self._task.has_named_classes
        return Signature(
            inputs=input_specs(self._example(), self.config),
            task=self.task,
            class_count=self.config.num_labels if classifies else None,
            class_names=class_names(self.config.id2label) if classifies else None,
            first_output=output_kind(
                [self.config.num_labels], True, getattr(self.config, "problem_type", None)
            )
            if self._task.is_classifier
            else "other",
        )

    def load(self) -> TorchModel:
        module = self._loaded()
        if self._pooling:
            encoder = sentence_encoder(module, *self._pooling)
            return TorchModel(encoder, self._example(), self._renamed)
        return TorchModel(module, self._example(), lambda output: self._renamed(_logits(output)))

    def _renamed(self, outputs: dict[str, Any]) -> dict[str, Any]:
        if len(self._outputs) > len(outputs):
            raise PipelineError(
                f"model: {self.name} has too few outputs to name {listing(self._outputs)}"
            )
        names = [*self._outputs, *list(outputs)[len(self._outputs) :]]
        return dict(zip(names, outputs.values(), strict=True))

    def _loaded(self) -> Any:
        # transformers draws a progress bar of its own.
        with loading(self.name), quiet_streams():
            return self._module().eval()

    def _module(self) -> Any:
        import torch
        import transformers

        loader = getattr(transformers, f"AutoModel{self._task.head}")
        options = {"dtype": torch.float32, "trust_remote_code": self.trusts_code}
        if self._task.modality.is_padded:
            # With SDPA, PyTorch and ONNX Runtime disagree on a fully masked row.
            options["attn_implementation"] = "eager"
        if self._checkpoint:
            module = loader.from_config(self.config, **options)
            self._checkpoint.load_into(module)
            return module
        module, outcome = loader.from_pretrained(
            self.folder, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
        if misfits := sorted(key for key, *_ in outcome["mismatched_keys"]):
            raise PipelineError(
                f"model: in {self.name}, {listing(misfits)} do not have the shapes that "
                "config.json gives them"
            )
        unused = ("pooler.",) if self._pooling else ()
        if missing := sorted(key for key in outcome["missing_keys"] if not key.startswith(unused)):
            # transformers would fill these with random numbers and carry on.
            raise PipelineError(f"model: {self.name} has no weights for {listing(missing)}")
        return module


def _logits(output: Any) -> dict[str, Any]:
    return {name: value for name, value in output.items() if name.endswith("logits")}
