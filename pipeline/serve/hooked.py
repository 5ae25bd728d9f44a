"""Predicting with a user's hooks or task, or with a processor that needs transformers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import RLock
from typing import Any

import numpy as np

from pipeline.compat.hooks import is_olives
from pipeline.core.verbosity import quiet_datasets, quiet_libraries
from pipeline.data.batches import SamplePairs
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.hook_results import checked_batches, checked_samples, one_by_one
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.evaluate.runners import runner_of
from pipeline.hooks.hook import Hook
from pipeline.serve.script import UsersCode
from pipeline.tasks.post_processing import post_processed
from pipeline_runtime.adapter import Adapter, Request
from pipeline_runtime.batching import Arrays, Batch, unpadded
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.manifest import Bundle
from pipeline_runtime.modalities.columns import input_columns
from pipeline_runtime.preprocessing.processors import Processors

_ANY_LABEL = LabelRule("anything", lambda *_: True)
"""A rule that accepts any label. None is scored here, but some say how to read the outputs."""


class HookedAdapter(Adapter):
    """Runs a user's code and transformers in the caller's thread, and one call at a time."""

    can_prepare_in_threads = False

    def __init__(self, bundle: Bundle, script: Path | None, trusts_code: bool) -> None:
        self._trusts_code, self._lock = trusts_code, RLock()
        with quiet_libraries():
            self._code = code = UsersCode.of(bundle, script)
        super().__init__(bundle, code.task)
        self._hook, self._loader = code.hooks.get("pre_process"), code.hooks.get("dataloader")
        self._post_process = code.hooks.get("post_process")
        self.has_pre_process_hook, self.doubts = bool(self._hook), code.doubts
        post = self._post_process and {"post_process": self._post_process.name}
        known = {**vars(self.options), **(post or {}), "made_up": {}, "labels": "none"}
        self.options = DataOptions.model_validate(known)

    @cached_property
    def processors(self) -> Processors:
        spec, is_for_user = (
            self.manifest.preprocessing,
            self._hook or not self._code.task.is_built_in,
        )
        # A user's code may call anything that the library's own processor has.
        if not spec.needs_transformers and not (is_for_user and (spec.tokenizer or spec.audio)):
            return super().processors
        from pipeline.models.onnx_file import OnnxModel

        graphs, folder = self.bundle.graphs, self.bundle.folder / self.manifest.processor_folder
        with self._running():
            model = OnnxModel(
                graphs[runner_of(self.signature).graphs[0]], None, self._trusts_code, folder
            )
            return model.library_processors(self.signature, self._code.task)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._lock, quiet_libraries(), self._code.importing():
            yield

    def decode(self, tokens: Sequence[int], is_raw: bool = False) -> str:
        processors = self.processors
        with self._running():
            return processors.decode(tokens, is_raw)

    def samples(self, request: Request, has_arrays: bool) -> list[Batch]:
        is_prepared = has_arrays and request.row.keys() >= set(self.signature.names)
        hook = None if is_prepared else self._hook
        if hook and request.prompt:
            raise PipelineError(f"prompt: {hook} prepares the texts, so put any prompt before them")
        with self._running():
            samples = self._through_hooks(request, hook, has_arrays)
            if hook and self.reader.is_padded and len(samples) == 1:
                request.doubts += self._cut_by_hook(request, samples[0])
        return samples

    def _through_hooks(self, request: Request, hook: Hook | None, has_arrays: bool) -> list[Batch]:
        made: Any = [{"label": None, **request.row}]
        if hook:
            # A hook may read a label.
            rows = _Rows([{"label": 0, **self._under_the_datas_names(request)}])
            made = hook(rows.dataset if is_olives(hook) else rows, size=1, processor=self.processor)
        if is_olives(self._loader):
            # Olive's dataloader may be what makes the model's inputs, so it gets them raw.
            return self._loaded([*hook.items(made)] if hook and not is_olives(hook) else made)
        if hook:
            samples = [*checked_samples(hook, made, self.signature, _ANY_LABEL)]
        else:
            samples = super().samples(request, has_arrays)
        return self._loaded(SamplePairs(samples, 0)) if self._loader else samples

    def _loaded(self, samples: Any) -> list[Batch]:
        assert self._loader
        batches = self._loader(samples, batch_size=1)
        return [*one_by_one(checked_batches(self._loader, batches, self.signature, _ANY_LABEL))]

    def kept(self, outputs: Arrays, sample: Batch) -> Arrays:
        if not self._post_process:
            return super().kept(outputs, sample)
        with self._running():
            return post_processed(self._post_process, outputs, sample, self._code.task)

    def result(self, request: Request) -> Any:
        hook = self._inputs_for if self._hook else None
        answer = replace(
            self.answer(request), is_post_processed=bool(self._post_process), hook=hook
        )
        with self._running():
            return self.predictor.result(answer)

    def _inputs_for(self, item: Any) -> Arrays:
        self.read(request := Request(0, item, None))
        return {name: x[0] for name, x in self.samples(request, False)[0].arrays.items()}

    def _cut_by_hook(self, request: Request, sample: Batch) -> Iterator[str]:
        """Yield a warning if the hook truncated the text, so that more text would add no token."""
        texts = {name: cell for name, cell in request.row.items() if isinstance(cell, str)}
        tokenizer = self.processors.tokenizer
        if tokenizer is None or not self.signature.takes_text or len(texts) not in (1, 2):
            return
        read = unpadded(sample.arrays)["input_ids"].size
        if read >= len(tokenizer(*texts.values(), verbose=False)["input_ids"]):
            return
        longer = replace(request, row=request.row | {k: f"{x} {x}" for k, x in texts.items()})
        again = self._through_hooks(longer, self._hook, has_arrays=False)
        if [unpadded(x.arrays)["input_ids"].size for x in again] == [read]:
            yield f"Only {read} of its tokens were read. Split the text to have all read."

    def _under_the_datas_names(self, request: Request) -> dict[str, Any]:
        """Name the row's cells as the columns of the run's data, which is what a hook reads."""
        row, columns = request.row, self.manifest.columns
        names = self.named_columns or input_columns(columns, self.manifest.data.label_column)
        is_renamed = len(names) == len(row) and not isinstance(request.item, Mapping)
        is_renamed &= bool(self.named_columns) or not row.keys() <= set(columns)
        return dict(zip(names, row.values(), strict=True)) if is_renamed else row


class _Rows(list[dict[str, Any]]):
    """One row, which becomes a ``Dataset`` only if a hook asks for more than a list has.

    Making one would encode a picture as PNG, which takes ten times as long as all else.
    """

    @cached_property
    def dataset(self) -> Any:
        if any(isinstance(x, np.ndarray | os.PathLike) for x in self[0].values()):
            return [*self]
        with quiet_datasets():
            import datasets

            return datasets.Dataset.from_list([*self])

    def shuffle(self, *arguments: Any, **options: Any) -> "_Rows":
        return self

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if isinstance(index, int) else self.dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.dataset, name)
