"""A Hugging Face or timm model folder, local or downloaded from the hub."""

import io
from contextlib import redirect_stderr
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from pipeline.cache import read_json
from pipeline.errors import PipelineError, listing, summary
from pipeline.fingerprint import content_digest
from pipeline.models.spec import ModelSpec, TorchModel, class_names, input_spec
from pipeline.signature import Signature

_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")


def download(hub_id: str) -> Path:
    """Fetch the configs and one copy of the weights; repositories often hold several."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    for weights in _WEIGHT_PATTERNS:
        with disable_progress_bars():
            folder = Path(snapshot_download(hub_id, allow_patterns=["*.json", weights]))
        if any(folder.glob(weights)):
            break
    return folder


class PretrainedModel(ModelSpec):
    folder: Path

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self._weights = sorted(
            path for pattern in _WEIGHT_PATTERNS for path in folder.glob(pattern)
        )
        try:
            config = read_json(folder / "config.json")
        except (OSError, ValueError) as error:
            raise PipelineError(f"model: no readable config.json in {name}: {error}") from error
        if not self._weights:
            raise PipelineError(f"model: {name} holds no weights ({listing(_WEIGHT_PATTERNS)})")
        architectures = config.get("architectures") or []
        if architectures and not any("ForImageClassification" in a for a in architectures):
            raise PipelineError(
                f"model: {name} is a {architectures[0]}. Hub ids and folders must be image "
                "classifiers; bring other models as an .onnx file or with model_zoo.register."
            )

    @cached_property
    def fingerprint(self) -> str:
        return content_digest([*self.companion_files, *self._weights])

    @property
    def preprocessing_fingerprint(self) -> str:
        return content_digest(self.companion_files)

    @cached_property
    def _config(self) -> Any:
        from transformers import AutoConfig

        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise PipelineError(f"model: cannot read {self.name}: {summary(error)}") from error

    def _example(self) -> dict[str, Any]:
        import torch

        if self.image_processor:
            shape = self.image_processor(Image.new("RGB", (256, 256))).shape
        else:
            size = getattr(self._config, "image_size", 224)
            sides = (size, size) if isinstance(size, int) else size
            shape = (getattr(self._config, "num_channels", 3), *sides)
        return {"pixel_values": torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))}

    def _read_signature(self) -> Signature:
        return Signature(
            inputs=tuple(input_spec(name, tensor) for name, tensor in self._example().items()),
            class_count=self._config.num_labels,
            class_names=class_names(self._config.id2label),
        )

    def load(self) -> TorchModel:
        import torch
        from transformers import AutoModelForImageClassification

        try:
            # transformers draws a progress bar of its own.
            with redirect_stderr(io.StringIO()):
                module, loading = AutoModelForImageClassification.from_pretrained(
                    self.folder,
                    dtype=torch.float32,
                    output_loading_info=True,
                    trust_remote_code=False,
                )
        except Exception as error:
            raise PipelineError(f"model: cannot load {self.name}: {summary(error)}") from error
        if missing := sorted(loading["missing_keys"]):
            # transformers would fill these with random numbers and carry on.
            raise PipelineError(f"model: {self.name} has no weights for {listing(missing)}")
        return TorchModel(module.eval(), self._example(), lambda output: {"logits": output.logits})
