"""From what a user holds to the model's inputs, by the run's own preprocessing."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from pipeline.compat.preprocessor import suiting_hooks
from pipeline.core.batching import Arrays, unpadded
from pipeline.core.disk import from_home
from pipeline.core.errors import PipelineError, failing_as
from pipeline.data.batches import Samples
from pipeline.data.preprocessing.hook_results import checked_batches, one_by_one
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.data.preprocessing.preprocessor import Preprocessor
from pipeline.data.ranges import is_fainter, is_larger
from pipeline.data.sources.source import Source
from pipeline.data.store import Batch
from pipeline.modalities.sound import Recording
from pipeline.serve.bundle import Bundle
from pipeline.serve.script import Script
from pipeline.tasks.base import Setting, Task
from pipeline.tasks.columns import input_columns

_ANY_LABEL = LabelRule("anything", lambda *_: True)
"""Labels are not scored here, but some say how to read the outputs."""
_OTHER_PREPROCESSING = (
    "The model was judged on arrays that were prepared elsewhere, but this is prepared by "
    "the processor in its folder. If the two differ, pass arrays."
)


class Preparer:
    def __init__(self, bundle: Bundle, task: Task, script: Script) -> None:
        self._bundle, self._task, self.signature = bundle, task, bundle.manifest.signature
        self._modality = task.carrier(self.signature).modality
        self._hook, self._loader = script.hook("pre_process"), script.hook("dataloader")
        self.hook, options = self._through_hook if self._hook else None, bundle.options
        self._options = options.model_copy(update={"label_column": None})
        self._named_columns = options.text_columns or [*filter(None, [options.image_column])]

    @cached_property
    def processor(self) -> Any:
        return self._bundle.model.processor(self.signature)

    def prepare(
        self, item: Any, prompt: str | None, doubts: list[str]
    ) -> tuple[dict[str, Any], list[Batch]]:
        """Return an input's row and its samples. Whatever may spoil its result joins ``doubts``."""
        row, options = self._row(item, doubts), self._options
        if not row.keys() >= set(self._named_columns):
            options = options.model_copy(update={"text_columns": None, "image_column": None})
        setting = Setting(self.signature, options, prompt, doubts)
        has_arrays = any(isinstance(cell, np.ndarray) for cell in row.values())
        hook = None if has_arrays and row.keys() >= set(self.signature.names) else self._hook
        plain = Preprocessor(
            source=Source("the input", None, lambda _: {}),
            options=options,
            model=self.signature,
            pre_process=hook or self._task.default_pre_process(setting, is_for_predict=True),
            dataloader=self._loader,
            label_rule=_ANY_LABEL,
            processor=lambda: self.processor,
            processor_fingerprint="",
            replaces_recipe_source=False,
        )
        config, rows = suiting_hooks(plain, hook is not None), [{"label": None, **row}]
        if hook:
            # A hook may read a label, and may use the methods of a Dataset.
            rows = [{"label": 0, **self._under_the_datas_names(row, item)}]
            is_table = not (has_arrays or any(isinstance(x, Recording) for x in row.values()))
            rows = datasets.Dataset.from_list(rows) if is_table else rows
        made = config.pre_process(rows, size=1, processor=self.processor)
        samples: Any = list(config.samples_in(made))
        if loader := config.batcher:
            batches = loader(Samples(samples, 0), batch_size=1)
            samples = one_by_one(checked_batches(loader, batches, self.signature, _ANY_LABEL))
        samples = list(samples)
        doubts += (doubt for x in samples for doubt in self._outside_range(x, has_arrays))
        if hook and self._modality.is_padded and len(samples) == 1:
            doubts += self._cut_by_hook(row, samples[0])
        return row, samples

    def _cut_by_hook(self, row: Mapping[str, Any], sample: Batch) -> Iterator[str]:
        """Notice a sample that holds only the first of its text's tokens."""
        texts = [cell for cell in row.values() if isinstance(cell, str)]
        tokenizer, arrays = self._bundle.model.tokenizer, unpadded(sample.arrays)
        if tokenizer is None or "input_ids" not in arrays or len(texts) not in (1, 2):
            return
        whole = tokenizer(*texts, verbose=False)["input_ids"]
        *read, _ = arrays["input_ids"].ravel().tolist()
        if len(read) + 1 < len(whole) and read == whole[: len(read)]:
            yield f"Only {len(read) + 1} of its tokens were read. Split the text to have all read."

    def _through_hook(self, item: Any) -> Arrays:
        return {name: x[0] for name, x in self.prepare(item, None, [])[1][0].arrays.items()}

    def _outside_range(self, sample: Batch, is_given: bool) -> Iterator[str]:
        """Scales that were fixed on the run's samples clip larger values, and lose fainter ones."""
        if not is_given and self._bundle.manifest.precision == "fp32":
            return
        for name, judged in self.signature.ranges.items():
            values = sample.arrays[name]
            if is_larger(values, judged) or (is_given and is_fainter(values, judged)):
                yield (
                    f"The values of {name!r} are outside what the model was judged on, which ran "
                    f"from {judged.low:g} to {judged.high:g}, so the result may be wrong. Prepare "
                    "them as the run's data was, or run again with such samples among the data."
                )

    def _row(self, item: Any, doubts: list[str]) -> dict[str, Any]:
        main, reads_text = self.signature.inputs[0], self._modality.is_padded
        is_path = isinstance(item, os.PathLike) or (isinstance(item, str) and not reads_text)
        if is_path and Path(item).suffix.lower() == ".npz":
            with failing_as(f"cannot read {item} as arrays"), np.load(from_home(item)) as file:
                item = dict(file)
        is_array = hasattr(item, "shape") and not isinstance(item, str)
        is_numbers = isinstance(item, list | float | int) and not reads_text
        if is_array or is_numbers or (main.dtype == "object" and isinstance(item, str)):
            item = {main.name: np.asarray(item)}
        if isinstance(item, Mapping):
            row = {k: np.asarray(v) if hasattr(v, "shape") else v for k, v in item.items()}
            if (raw := self._raw_in(row)) is None:
                return row
            item = raw
        if self._task.takes_pairs and isinstance(item, str):
            raise PipelineError(f"expected a pair of texts, not {item!r:.60}")
        if not self._hook and self._bundle.was_fed_arrays:
            doubts.append(_OTHER_PREPROCESSING)
        return self._modality.row_of(item)

    def _raw_in(self, row: Mapping[str, Any]) -> Any:
        """Return the picture or the sound that a lone array is, unless it is the model's input."""
        main, (name, values) = self.signature.inputs[0], next(iter(row.items()), ("", None))
        if len(row) != 1 or not isinstance(values, np.ndarray) or "float" not in main.dtype:
            return None
        is_whole, judged = values.dtype.kind in "iu", self.signature.ranges.get(main.name)
        if name == main.name and self._bundle.was_fed_arrays:
            # The run's own arrays may have held whole numbers, such as pixels up to 255.
            if not is_whole or (judged and not is_larger(values, judged)):
                return None
        elif name == main.name and self._hook and not is_whole:
            return None
        return self._modality.raw_in(values, main, lambda: self.processor)

    def _under_the_datas_names(self, row: dict[str, Any], item: Any) -> dict[str, Any]:
        """A hook reads the columns that the data had."""
        label, columns = self._bundle.options.label_column, self._bundle.manifest.columns
        names = self._named_columns or input_columns(columns, label)
        is_renamed = len(names) == len(row) and not isinstance(item, Mapping)
        is_renamed &= bool(self._named_columns) or not row.keys() <= set(columns)
        return dict(zip(names, row.values(), strict=True)) if is_renamed else row
