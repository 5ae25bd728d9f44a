"""Turning a user's input into the model's samples, and their outputs into a result."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline_runtime.batching import Arrays, Batch
from pipeline_runtime.errors import PipelineError, failing_as
from pipeline_runtime.manifest import Bundle
from pipeline_runtime.modalities import reader_of
from pipeline_runtime.modalities.base import InputOptions, Setting, as_inputs
from pipeline_runtime.modalities.columns import columns_by_name
from pipeline_runtime.paths import from_home
from pipeline_runtime.predictors.base import Predictor
from pipeline_runtime.predictors.results import Answer
from pipeline_runtime.preprocessing.processors import Processors
from pipeline_runtime.preprocessing.ranges import is_fainter, is_larger

_OTHER_PREPROCESSING = (
    "The model was judged on arrays that were prepared elsewhere, but this is prepared by "
    "the processor in its folder. If the two differ, pass arrays."
)
_ONLY_ARRAYS = (
    "the model was judged on arrays that were prepared elsewhere, and its folder has no processor. "
    "Pass an array that is prepared in the same way."
)
_ZIP = b"PK\x03\x04"


@dataclass
class Request:
    """One input on its way through the model. Each step fills in more of it."""

    number: int
    item: Any
    prompt: str | None
    row: dict[str, Any] = field(default_factory=dict)
    image_size: tuple[int, int] | None = None
    samples: list[Batch] = field(default_factory=list)
    """Batches of one. A long input may give several."""
    outputs: dict[int, Arrays] = field(default_factory=dict)
    """The kept outputs of each sample, by the sample's index."""
    doubts: list[str] = field(default_factory=list)
    """Warnings that its result may be wrong."""

    def name(self) -> str:
        return f"input {self.number}"


class Adapter:
    """Prepares inputs as the run did. pipeline extends it to run a user's hooks."""

    can_prepare_in_threads = True
    has_pre_process_hook = False
    doubts: Sequence[str] = ()
    """The warnings that ``load`` gives."""

    def __init__(self, bundle: Bundle, predictor: Predictor) -> None:
        self.bundle, self.manifest, self.predictor = bundle, bundle.manifest, predictor
        self.signature, self.reader = self.manifest.signature, reader_of(self.manifest.modality)
        # Labels are not read here, so their column need not be there.
        self.options: InputOptions = self.manifest.data.model_copy(update={"label_column": None})
        # Beside an image, a text is its label.
        texts = None if self.reader.name == "image" else self.options.text_columns
        self.named_columns: Sequence[str] = texts or [*filter(None, [self.options.image_column])]

    @cached_property
    def processors(self) -> Processors:
        return Processors.described(
            str(self.bundle.folder), self.manifest.preprocessing, self.bundle.read
        )

    @cached_property
    def processor(self) -> Any:
        missing = _ONLY_ARRAYS if self.manifest.was_fed_arrays else None
        return self.processors.for_inputs(self.signature, missing)

    def decode(self, tokens: Sequence[int], is_raw: bool = False) -> str:
        return self.processors.decode(tokens, is_raw)

    def detached(self, item: Any) -> Any:
        """Copy an input that its owner may change or close before it is read."""
        if isinstance(item, str | bytes | os.PathLike):
            return item
        if isinstance(item, Mapping):
            return {name: self.detached(cell) for name, cell in item.items()}
        if hasattr(item, "read"):
            with failing_as("cannot read the file"):
                content = item.read()
            return content.removesuffix("\n") if isinstance(content, str) else content
        if isinstance(item, bytearray | memoryview):
            return bytes(item)
        if hasattr(item, "shape"):
            return np.asarray(item).copy()
        if type(item) in (list, tuple):
            is_plain = all(isinstance(cell, int | float) for cell in item)
            return type(item)(item if is_plain else map(self.detached, item))
        return self.reader.detached(item)

    def read(self, request: Request) -> None:
        """Decode the input into ``request.row``, in the form of a row of the data."""
        item, main, reads_text = request.item, self.signature.inputs[0], self.reader.is_padded
        if request.prompt and not reads_text:
            raise PipelineError("prompt: only a text can have one")
        is_path = isinstance(item, os.PathLike) or (isinstance(item, str) and not reads_text)
        if is_path and Path(item).suffix.lower() == ".npz":
            item = _arrays_in(from_home(item), str(item))
        elif isinstance(item, bytes) and item.startswith(_ZIP):
            item = _arrays_in(io.BytesIO(item), "the bytes")
        is_numbers = isinstance(item, list | float | int) and not reads_text
        if (
            isinstance(item, np.ndarray)
            or is_numbers
            or (main.dtype == "object" and isinstance(item, str))
        ):
            item = {main.name: np.asarray(item)}
        if isinstance(item, Mapping):
            if (raw := self._raw_in(item)) is None:
                request.row = dict(item)
                return
            item = raw
        if self.predictor.takes_pairs and isinstance(item, str):
            raise PipelineError(f"expected a pair of texts, not {item!r:.60}")
        if not self.has_pre_process_hook and self.manifest.was_fed_arrays:
            request.doubts.append(_OTHER_PREPROCESSING)
        request.row = self.reader.row_of(item)

    def prepare(self, request: Request) -> None:
        """Make the row's samples, and let go of any picture, which may be far larger."""
        has_arrays = any(isinstance(cell, np.ndarray) for cell in request.row.values())
        request.samples = self.samples(request, has_arrays)
        for sample in request.samples:
            request.doubts += self._outside_range(sample, has_arrays)
        pictures = {k: x.size for k, x in request.row.items() if hasattr(x, "getexif")}
        request.image_size = pictures.get(self.options.image_column or "") or next(
            iter(pictures.values()), None
        )
        request.item, request.row = (
            None,
            {k: x for k, x in request.row.items() if k not in pictures},
        )

    def samples(self, request: Request, has_arrays: bool) -> list[Batch]:
        with failing_as("cannot prepare it"):
            pairs = self.default_pairs(request)
            samples = [Batch(as_inputs(x, self.signature, False), [label]) for x, label in pairs]
        if not samples:
            raise PipelineError("it gives the model nothing to work on")
        return samples

    def default_pairs(self, request: Request) -> Iterator[Any]:
        options, rows = self.options, [{"label": None, **request.row}]
        if not self._has_named_columns(request):
            options = options.model_copy(update={"text_columns": None, "image_column": None})
        setting = Setting(self.signature, options, self.reader, request.prompt, request.doubts)
        if self.reader.holds_inputs(rows, self.signature):
            return ((row, self.predictor.label_in(row, self.signature)) for row in rows)
        return self.predictor.pre_process_input(rows, self.processor, setting)

    def _has_named_columns(self, request: Request) -> bool:
        """Tell whether the row must be read by the recipe's names for its columns.

        Otherwise it is read by its own, which must then leave no doubt about the order of a pair.
        """
        row = request.row
        if not isinstance(request.item, Mapping):
            return False
        is_clear = len(row) == 1 or not self.options.text_columns or columns_by_name(*row)
        return row.keys() >= set(self.named_columns) or not is_clear

    def kept(self, outputs: Arrays, sample: Batch) -> Arrays:
        return self.predictor.keep(outputs, sample)

    def result(self, request: Request) -> Any:
        return self.predictor.result(self.answer(request))

    def shown(self, result: Any) -> Any:
        return self.predictor.shown(result, self.signature)

    def answer(self, request: Request) -> Answer:
        outputs = [request.outputs[index] for index in sorted(request.outputs)]
        known = self.signature, self.processor, self.decode
        return Answer(request.row, request.samples, outputs, *known, request.image_size)

    def _outside_range(self, sample: Batch, is_given: bool) -> Iterator[str]:
        """Warn of values outside the run's range: fixed scales clip them or round them away."""
        if not is_given and self.manifest.precision == "fp32":
            return
        for name, judged in self.signature.ranges.items():
            values = sample.arrays[name]
            if is_larger(values, judged) or (is_given and is_fainter(values, judged)):
                yield (
                    f"The values of {name!r} are outside what the model was judged on, which ran "
                    f"from {judged.low:g} to {judged.high:g}, so the result may be wrong. Prepare "
                    "them as the run's data was, or run again with such samples among the data."
                )

    def _raw_in(self, row: Mapping[str, Any]) -> Any:
        """Return the image or recording in a row of one array, or ``None`` if it is prepared."""
        main, (name, values) = self.signature.inputs[0], next(iter(row.items()), ("", None))
        if len(row) != 1 or not isinstance(values, np.ndarray) or "float" not in main.dtype:
            return None
        is_whole, judged = values.dtype.kind in "iu", self.signature.ranges.get(main.name)
        if name == main.name and self.manifest.was_fed_arrays:
            # The run's own arrays may have held whole numbers, such as pixels up to 255.
            if not is_whole or (judged and not is_larger(values, judged)):
                return None
        elif name == main.name and self.has_pre_process_hook and not is_whole:
            return None
        return self.reader.raw_in(values, main, lambda: self.processor)


def _arrays_in(file: Path | io.BytesIO, name: str) -> Arrays:
    with failing_as(f"cannot read {name} as arrays"), np.load(file) as arrays:
        return dict(arrays)
