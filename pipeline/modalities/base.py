"""What a run asks about the kind of its samples. The defaults are those of plain tensors."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.base import Reader
from pipeline_runtime.signature import Role, Signature, TensorSpec


class ModelParts(Protocol):
    """What a modality may need of a hub or folder model."""

    name: str

    @property
    def config(self) -> Any: ...

    @property
    def image_processor(self) -> Any: ...

    @property
    def audio_processor(self) -> Any: ...

    @property
    def tokenizer(self) -> Any: ...

    def takes(self, name: str) -> bool: ...


@dataclass(frozen=True)
class ProcessorCall:
    """Python that turns a stand-in sample into the model's inputs."""

    class_name: str
    arguments: str
    imports: tuple[str, ...] = ()


class Modality(Reader):
    input_role: Role = "unknown"
    """The role of the model's first input."""
    has_builtin_sample = False

    def example(self, model: ModelParts, random: Any) -> dict[str, Any]:
        """Return tensors to trace the model with. ``random`` is a ``torch.Generator``."""
        raise PipelineError(
            f"model: the inputs of {model.name} are unknown; register it in the zoo"
        )

    def input_specs(
        self, specs: tuple[TensorSpec, ...], model: ModelParts
    ) -> tuple[TensorSpec, ...]:
        """Return the specs of ``example``, with names for any further axes that may vary."""
        return specs

    def thumbnail(self, sample: np.ndarray) -> str:
        """Return a JPEG in base64 for the gallery, or an empty string."""
        return ""

    def processor_call(self, model: Signature, files: Collection[str]) -> ProcessorCall | None:
        """Return code that calls the model's transformers processor, if ``files`` hold one."""
        return None
