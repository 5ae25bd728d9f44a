"""A Hugging Face or timm model folder, local or downloaded from the hub."""

import inspect
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from pipeline.core.errors import PipelineError, listing
from pipeline.core.fingerprint import content_digest, digest
from pipeline.core.signature import Signature, TaskName
from pipeline.core.verbosity import is_verbose, quiet_streams
from pipeline.models.architectures import HEADS, task_of_class
from pipeline.models.checkpoints import Checkpoint
from pipeline.models.configs import loading, read_config
from pipeline.models.spec import COMPANION_FILES, ModelSpec, TorchModel, class_names, input_specs
from pipeline.models.text import sentence_encoder, sentence_pooling
from pipeline.models.zoo.registry import Pretrained

_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
_EXAMPLE_TOKENS = 16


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
    task: TaskName

    def __init__(
        self,
        name: str,
        folder: Path,
        task: TaskName | None,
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
        self.task = self._choose_task(task, config)
        self._pooling = sentence_pooling(folder) if self.task == "embeddings" else None

    def _choose_task(self, named: TaskName | None, config: dict[str, Any]) -> TaskName:
        architecture = next(iter(config.get("architectures") or ()), "model of unknown class")
        task = named or task_of_class(architecture)
        if not named and "pretrained_cfg" in config:
            task = "image-classification"
        elif not named and (self.folder / "modules.json").is_file():
            task = "embeddings"
        if task not in HEADS or (task == "embeddings" and "vocab_size" not in config):
            raise PipelineError(
                f"task: {self.name} is a {architecture}. Hub ids and folders can be used for "
                f"{listing(HEADS)} (of text). Name one of those, or bring the model as an .onnx "
                "file or with model_zoo.register."
            )
        return task

    @cached_property
    def fingerprint(self) -> str:
        weights = (
            self._checkpoint.fingerprint if self._checkpoint else content_digest(self._weights)
        )
        return digest(
            [
                self.preprocessing_fingerprint,
                weights,
                self.task,
                self._pooling,
                self._inputs,
                self._outputs,
            ]
        )

    @cached_property
    def _config(self) -> Any:
        from transformers import AutoConfig

        with loading(self.name):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trusts_code)

    def _example(self) -> dict[str, Any]:
        usual = self._usual_example()
        if "input_ids" in usual and "token_type_ids" in self._inputs:
            usual["token_type_ids"] = usual["input_ids"] * 0
        if unknown := [name for name in self._inputs if name not in usual]:
            raise PipelineError(
                f"model: {self.name} takes {listing(usual)}, not {listing(unknown)}"
            )
        return {name: usual[name] for name in self._inputs} or usual

    def _usual_example(self) -> dict[str, Any]:
        import torch

        random = torch.Generator().manual_seed(0)
        if self.task != "image-classification":
            return self._text_example(random)
        if self.image_processor:
            shape = self.image_processor(Image.new("RGB", (256, 256))).shape
        else:
            size = getattr(self._config, "image_size", 224)
            sides = (size, size) if isinstance(size, int) else size
            shape = (getattr(self._config, "num_channels", 3), *sides)
        return {"pixel_values": torch.randn(1, *shape, generator=random)}

    def _text_example(self, random: Any) -> dict[str, Any]:
        import torch
        from transformers import MODEL_MAPPING

        if not hasattr(self._config, "vocab_size"):
            raise PipelineError(
                f"task: {self.task!r} needs a text model, and {self.name} is not one"
            )
        ids = torch.randint(self._config.vocab_size, (2, _EXAMPLE_TOKENS), generator=random)
        lengths = torch.tensor([[_EXAMPLE_TOKENS], [_EXAMPLE_TOKENS // 2]])
        mask = (torch.arange(_EXAMPLE_TOKENS) < lengths).long()
        example = {"input_ids": ids, "attention_mask": mask}
        kind = MODEL_MAPPING.get(type(self._config), None) or self._loaded()
        takes = inspect.signature(kind.forward).parameters
        if "token_type_ids" in takes and self.tokenizer and "token_type_ids" in self.tokenizer("a"):
            example["token_type_ids"] = torch.zeros_like(ids)
        return example

    def _read_signature(self) -> Signature:
        classifies = self.task.endswith("classification")
        return Signature(
            inputs=input_specs(self._example(), self._config),
            task=self.task,
            class_count=self._config.num_labels if classifies else None,
            class_names=class_names(self._config.id2label) if classifies else None,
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

        loader = getattr(transformers, f"AutoModel{HEADS[self.task]}")
        options = {"dtype": torch.float32, "trust_remote_code": self.trusts_code}
        if self.task != "image-classification":
            # With SDPA, PyTorch and ONNX Runtime disagree on a fully masked row.
            options["attn_implementation"] = "eager"
        if self._checkpoint:
            module = loader.from_config(self._config, **options)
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
