"""What a run asks about the kind of its samples. The defaults are those of plain tensors."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.core.signature import Role, Signature, TensorSpec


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


class Modality:
    input_role: Role = "unknown"
    """That of the model's first input."""
    has_builtin_sample = False
    is_padded = False
    may_hold_inputs = True
    """Whether a row with a column named after the model's input needs no preprocessing."""

    def example(self, model: ModelParts, random: Any) -> dict[str, Any]:
        """Tensors to trace the model with. ``random`` is a ``torch.Generator``."""
        raise PipelineError(
            f"model: the inputs of {model.name} are unknown; register it in the zoo"
        )

    def input_specs(
        self, specs: tuple[TensorSpec, ...], model: ModelParts
    ) -> tuple[TensorSpec, ...]:
        """Those of ``example``, with the further axes that may vary named."""
        return specs

    def row_of(self, item: Any) -> dict[str, Any]:
        """An input of ``predict``, as a row of the data would hold it."""
        raise PipelineError(
            f"expected the model's inputs as a dict, an array or an .npz file, not {item!r:.60}"
        )

    def raw_in(self, values: np.ndarray, spec: TensorSpec, processor: Callable[[], Any]) -> Any:
        """Return what ``row_of`` takes for an array that is not yet prepared, and else ``None``."""
        return None

    def thumbnail(self, sample: np.ndarray) -> str:
        """For the gallery: a JPEG in base64, or nothing."""
        return ""

    def processor_call(self, model: Signature, files: Collection[str]) -> ProcessorCall | None:
        """``None`` unless ``files`` hold a transformers processor that fits the model."""
        return None
