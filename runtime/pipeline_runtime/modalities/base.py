"""What every modality's reader does. The defaults are those of plain tensors."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from pipeline_runtime.batching import Arrays
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import Signature, TensorSpec

ModalityName = Literal["tensors", "text", "image", "audio"]


class InputOptions:
    """The fields of a recipe's ``data`` that say how one input is prepared."""

    image_column: str | None
    text_columns: tuple[str, ...] | None
    max_length: int | None
    label_column: str | None
    prompts: Mapping[Any, str]

    if TYPE_CHECKING:

        def model_copy(self, *, update: Mapping[str, Any]) -> Self: ...


@dataclass(frozen=True)
class Setting:
    """What a default pre-process may need besides the rows."""

    model: Signature
    options: InputOptions
    reader: "Reader"
    prompt: str | None = None
    """The name of the prompt to put before a text, such as ``query``."""
    doubts: list[str] | None = None
    """The list that collects warnings about this input, during ``predict`` only."""


class Reader:
    name: ModalityName = "tensors"
    is_padded = False
    is_slow = False
    """Whether decoding an input takes long enough to be worth a thread."""
    may_hold_inputs = True
    """Whether a row with a column named after the model's input needs no preprocessing."""

    @property
    def suffixes(self) -> Collection[str]:
        """The suffixes of the files that a folder of inputs may hold, besides ``.npz``."""
        return ()

    def is_one_input(self, inputs: Any) -> bool:
        """Tell whether what was given as a list of inputs is a single one that can be iterated."""
        return False

    def detached(self, item: Any) -> Any:
        """Return an object of this modality in a form that its owner can no longer change."""
        return item

    def row_of(self, item: Any) -> dict[str, Any]:
        """Return an input of ``predict`` as a row of the data would hold it."""
        raise PipelineError(
            f"expected the model's inputs as a dict, an array or an .npz file, not {item!r:.60}"
        )

    def raw_in(self, values: np.ndarray, spec: TensorSpec, processor: Callable[[], Any]) -> Any:
        """Return what ``row_of`` takes for an array that is not yet prepared, and else ``None``."""
        return None

    def samples(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any] | None:
        """Return the rows' ``(inputs, label)`` pairs, or ``None`` if rows need no preparing."""
        return None

    def holds_inputs(self, rows: Any, model: Signature) -> bool:
        return self.may_hold_inputs and isinstance(rows[0], Mapping) and model.names[0] in rows[0]


def as_inputs(inputs: Any, model: Signature, batched: bool) -> Arrays:
    """Return the model's inputs, which may be given by name, by position, or as the only one."""
    if not isinstance(inputs, Mapping):
        is_a_list = isinstance(inputs, tuple | list) and len(inputs) == len(model.inputs)
        by_position = is_a_list and (len(inputs) > 1 or _is_whole_input(inputs[0], model, batched))
        inputs = dict(zip(model.names, inputs if by_position else [inputs], strict=False))
    arrays = model.conform(inputs, batched)
    _refuse_nan(arrays, model)
    return arrays


def _is_whole_input(value: Any, model: Signature, batched: bool) -> bool:
    return np.ndim(value) >= len(model.inputs[0].shape) - (not batched)


def _refuse_nan(arrays: Arrays, model: Signature) -> None:
    """Refuse an image that is not finite, and inputs that are all NaN.

    Outside images, some NaN may be padding, or missing values that the model fills in.
    """
    name, array = next(iter(arrays.items()))
    if model.inputs[0].role == "image" and not np.isfinite(array).all():
        raise PipelineError(f"expected finite numbers, but input {name!r} holds NaN or infinity")
    if array.size > 1 and all(x.dtype.kind == "f" and np.isnan(x).all() for x in arrays.values()):
        raise PipelineError(f"expected numbers, but input {name!r} is all NaN")
