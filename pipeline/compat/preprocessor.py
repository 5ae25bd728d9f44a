"""Passing data from hook to hook as Olive does, where any of them was written for it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets

from pipeline.compat.hooks import OliveHook, is_olives, marked
from pipeline.compat.raw_labels import are_unchanged, matched_classes, named_rows
from pipeline.data.labels.matching import Labels, are_synsets
from pipeline.data.origins import Tracer
from pipeline.data.preprocessing.drawing import Drawn
from pipeline.data.preprocessing.hook_results import checked_batches, checked_samples, one_by_one
from pipeline.data.preprocessing.preprocessor import Preprocessor
from pipeline.data.sampling import Subset
from pipeline.data.store import Batch, Store, relabel
from pipeline.hooks.hook import Hook

_UNCHANGED = OliveHook("data.dataset", marked(lambda rows: rows))


def rows_maker(dataset: Hook | None, pre_process: Hook | None, result: Any) -> Hook | None:
    """The hook that has to make rows of what a dataset hook returned, if only it knows how."""
    is_rows = isinstance(result, datasets.Dataset | datasets.IterableDataset | list | tuple)
    return pre_process if is_olives(dataset) and is_olives(pre_process) and not is_rows else None


def suiting_hooks(plain: Preprocessor, names_pre_process: bool) -> Preprocessor:
    """Olive's hooks get the rows as they are, unless the recipe names a pre-process hook."""
    if not any(map(is_olives, (plain.source.hook, plain.pre_process, plain.dataloader))):
        return plain
    own = OlivePreprocessor(**vars(plain))
    if plain.source.is_pre_processed or not names_pre_process:
        return replace(
            own, pre_process=replace(_UNCHANGED, fingerprint=own.pre_process.fingerprint)
        )
    return own


class OlivePreprocessor(Preprocessor):
    @property
    def _loads_early(self) -> bool:
        """Olive's dataloader may be what makes the model's inputs, so samples come after it."""
        return is_olives(self.dataloader)

    @property
    def _has_raw_labels(self) -> bool:
        return is_olives(self.pre_process)

    @property
    def batcher(self) -> Hook | None:
        return None if self._loads_early else self.dataloader

    @property
    def last_hook(self) -> Hook:
        return self.dataloader if self.dataloader and self._loads_early else self.pre_process

    def key(self, role: Subset) -> list[Any]:
        loader = self._loads_early and [self.last_hook.fingerprint, self.options.batch_size]
        return [*super().key(role), loader]

    def match(self, own: Labels) -> tuple[Labels | None, str]:
        if not self._has_raw_labels:
            return super().match(own)
        return None, matched_classes(own, self.model, self.options)[1]

    def rows_for_hook(self, drawn: Drawn) -> Any:
        if not self._has_raw_labels:
            return drawn.rows
        is_settled = drawn.label_match == "synset" or self.options.labels == "none"
        return named_rows(
            drawn.rows, drawn.dataset_name, is_settled and are_synsets(drawn.own.names)
        )

    def samples_in(self, result: Any) -> Iterator[Batch]:
        hook, loader = self.pre_process, self.last_hook
        rule = None if self._has_raw_labels and self.options.labels == "none" else self.label_rule
        if not self._loads_early:
            return checked_samples(hook, result, self.model, rule)
        dataset = result if is_olives(hook) else list(hook.items(result))
        batches = loader(dataset, batch_size=self.options.batch_size)
        return one_by_one(checked_batches(loader, batches, self.model, rule))

    def settle_labels(self, drawn: Drawn, tracer: Tracer, folder: Path) -> str:
        """Maps the labels that the hook handed on unchanged."""
        given = Store(folder).labels if self._has_raw_labels else []
        if all(label is None for label in given):
            return drawn.label_match
        classes = matched_classes(drawn.own, self.model, self.options)[0]
        own = [drawn.own.values[number] for number in drawn.numbers]
        if not classes or not are_unchanged(given, tracer.labels_read(), own, classes):
            return "hook"
        relabel(folder, classes)
        return drawn.label_match

    def hook_warnings(self, drawn: Drawn, tracer: Tracer, folder: Path) -> Iterator[str]:
        if not is_olives(self.pre_process):
            yield from super().hook_warnings(drawn, tracer, folder)
        elif not tracer.has_read:
            yield (
                f"Hook {self.pre_process.name!r} read none of the rows that it was given. If it "
                "keeps a cache of its own, the samples may be those of an earlier run."
            )
