"""What the rest of the pipeline needs to know about a model, wherever it came from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.cache import Cache
from pipeline.errors import PipelineError
from pipeline.fingerprint import code_digest
from pipeline.models.images import ImageProcessor, processor_in_folder
from pipeline.signature import InputSpec, Signature

COMPANION_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")
TORCH_LIBRARIES = ("torch", "torchvision", "transformers", "timm")


@dataclass(frozen=True)
class TorchModel:
    module: Any
    example: dict[str, Any]
    """Keyword arguments of one call."""
    output_transform: Callable[[Any], Any] = lambda output: output


class ModelSpec(ABC):
    name: str
    folder: Path | None = None
    """Where the model's Hugging Face config and processor files are, if it has any."""
    trained = True

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Covers the weights, and the code and config that give them meaning."""

    @abstractmethod
    def _read_signature(self) -> Signature: ...

    @abstractmethod
    def load(self) -> TorchModel | Path:
        """The PyTorch model, or the ONNX file that the user brought."""

    def signature(self, cache: Cache) -> Signature:
        """Cached, so that a repeated run never imports torch."""

        def build(folder: Path) -> None:
            (folder / "signature.json").write_bytes(
                self._read_signature().model_dump_json().encode()
            )

        key = [self.fingerprint, code_digest("models", libraries=TORCH_LIBRARIES)]
        entry = cache.entry("signature", key, build)
        return Signature.model_validate_json((entry / "signature.json").read_bytes())

    @property
    def companion_files(self) -> list[Path]:
        paths = [self.folder / name for name in COMPANION_FILES] if self.folder else []
        return [path for path in paths if path.is_file()]

    @cached_property
    def image_processor(self) -> ImageProcessor | None:
        return processor_in_folder(self.folder) if self.folder else None

    @property
    def preprocessing_fingerprint(self) -> str:
        return self.fingerprint


def input_spec(name: str, example: Any) -> InputSpec:
    """The batch axis is dynamic, and so is the second axis of token ids and of sequences."""
    array = example.detach().numpy()
    shape: list[int | str] = ["batch", *array.shape[1:]]
    if array.ndim == 3 or (array.ndim == 2 and array.dtype.kind == "i"):
        shape[1] = "sequence"
    return InputSpec(name=name, dtype=str(array.dtype), shape=tuple(shape))


def class_names(id2label: dict[Any, str] | None) -> tuple[str, ...] | None:
    """The names in class order, unless they are the placeholders of an unnamed head."""
    names = [str(name) for _, name in sorted((int(k), v) for k, v in (id2label or {}).items())]
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else tuple(names)


def named_outputs(output: Any) -> dict[str, Any]:
    """The tensors that a module returned, under the names that the ONNX outputs get."""
    import torch

    if torch.is_tensor(output):
        return {"output": output}
    if not isinstance(output, Mapping):
        output = {f"output_{index}": item for index, item in enumerate(output)}
    tensors = {name: value for name, value in output.items() if torch.is_tensor(value)}
    if not tensors:
        raise PipelineError("the model returned no tensor; check its output_transform_fn")
    return tensors
