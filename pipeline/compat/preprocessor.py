"""Passing data from hook to hook as Olive does, where any of them was written for it.

Such a hook expects the source's own labels, and may map them itself.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets

from pipeline.compat.hooks import OliveHook, is_olives, marked
from pipeline.data.labels.matching import Labels, are_synsets, match_labels
from pipeline.data.origins import Tracer
from pipeline.data.preprocessing.drawing import Drawn
from pipeline.data.preprocessing.hook_results import checked_batches, checked_samples, one_by_one
from pipeline.data.preprocessing.preprocessor import Preprocessor
from pipeline.data.sampling import Subset
from pipeline.data.sources.splits import Split
from pipeline.data.store import Store, relabel
from pipeline.hooks.hook import Hook
from pipeline_runtime.batching import Batch
from pipeline_runtime.errors import PipelineError

_UNCHANGED = OliveHook("data.dataset", marked(lambda rows: rows))


def rows_maker(dataset: Hook | None, pre_process: Hook | None, result: Any) -> Hook | None:
    """Return the Olive hook that must turn a dataset hook's result into rows, if one must."""
    is_rows = isinstance(result, datasets.Dataset | datasets.IterableDataset | list | tuple)
    return pre_process if is_olives(dataset) and is_olives(pre_process) and not is_rows else None


def suiting_hooks(plain: Preprocessor, names_pre_process: bool) -> Preprocessor:
    """Return a preprocessor that follows Olive's conventions, if any of the hooks is Olive's.

    Those hooks get the rows as they are, unless the recipe names a pre-process hook.
    """
    if not any(map(is_olives, (plain.source.hook, plain.pre_process, plain.dataloader))):
        return plain
    own = OlivePreprocessor(**vars(plain))
    if names_pre_process and not plain.source.is_pre_processed:
        return own
    return replace(own, pre_process=replace(_UNCHANGED, fingerprint=own.pre_process.fingerprint))


class OlivePreprocessor(Preprocessor):
    @property
    def _loads_early(self) -> bool:
        """Tell whether samples are stored after the dataloader, since Olive's may make inputs."""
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

    def match(self, own: Labels, split: Split) -> tuple[Labels | None, str]:
        return (None, self._classes(own)[1]) if self._has_raw_labels else super().match(own, split)

    def _classes(self, labels: Labels) -> tuple[dict[Any, int] | None, str]:
        """Return the model's class for each label, for use if the hook does not change it."""
        if self.options.labels == "none" or self.label_rule.read:
            return None, "none"
        try:
            matched, method = match_labels(labels, self.model, self.options)
        except PipelineError:
            if self.options.label_map:
                raise
            return None, "none"  # the hook knows best
        pairs = zip(labels.values, matched.values, strict=True)
        return {own: index for own, index in pairs if index is not None}, method

    def rows_for_hook(self, drawn: Drawn) -> Any:
        """Give the rows the dataset's name, by which hooks tell whether its labels need mapping.

        For ImageNet's synsets they would download a table to do what is done here without one, so
        such data goes under another name.
        """
        if self._has_raw_labels and isinstance(drawn.rows, datasets.Dataset) and drawn.dataset_name:
            is_settled = drawn.label_match == "synset" or self.options.labels == "none"
            suffix = "-rows" if is_settled and are_synsets(drawn.own.names) else ""
            drawn.rows.info.dataset_name = drawn.dataset_name + suffix
        return drawn.rows

    def samples_in(self, result: Any) -> Iterator[Batch]:
        hook, loader = self.pre_process, self.last_hook
        rule = None if self._has_raw_labels and self.options.labels == "none" else self.label_rule
        if not self._loads_early:
            return checked_samples(hook, result, self.model, rule)
        dataset = result if is_olives(hook) else list(hook.items(result))
        batches = loader(dataset, batch_size=self.options.batch_size)
        return one_by_one(checked_batches(loader, batches, self.model, rule))

    def settle_labels(self, drawn: Drawn, tracer: Tracer, folder: Path) -> str:
        """Map the labels that the hook handed on unchanged, and return how they were matched."""
        if self.label_rule.dense:
            return super().settle_labels(drawn, tracer, folder)
        given = Store(folder).labels if self._has_raw_labels else []
        if all(label is None for label in given):
            return drawn.label_match
        classes = self._classes(drawn.own)[0]
        own = [drawn.own.values[number] for number in drawn.numbers]
        if not classes or not are_unchanged(given, tracer.labels_read(), own, classes):
            return "hook"
        relabel(folder, classes.get)
        return drawn.label_match

    def hook_warnings(self, drawn: Drawn, tracer: Tracer, folder: Path) -> Iterator[str]:
        if not is_olives(self.pre_process):
            yield from super().hook_warnings(drawn, tracer, folder)
        elif not tracer.has_read:
            yield (
                f"Hook {self.pre_process.name!r} read none of the rows that it was given. If it "
                "keeps a cache of its own, the samples may be those of an earlier run."
            )


def are_unchanged(
    given: Sequence[Any], read: Sequence[str] | None, drawn: Sequence[Any], classes: dict[Any, int]
) -> bool:
    """Tell whether a hook's labels are still the source's. ``read`` has those of their rows."""
    if read:
        return all(new is None or str(new) == old for new, old in zip(given, read, strict=True))
    # Without the rows, only the counts tell. Where they fit both ways, the hook is trusted.
    counts = Counter(label for label in given if label is not None)
    as_classes = Counter(map(classes.get, drawn))
    is_identity = all(own == index for own, index in classes.items())
    return counts <= Counter(drawn) and (is_identity or not counts <= as_classes)
