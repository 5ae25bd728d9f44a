"""Drawn rows, through the pre-process hook, into a folder of samples."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from pipeline.core.cache import write_json
from pipeline.core.fingerprint import code_digest
from pipeline.core.progress import track
from pipeline.data.labels.matching import Labels, match_labels
from pipeline.data.origins import Tracer, write_origins
from pipeline.data.preprocessing.drawing import DataConfig, Drawn, draw
from pipeline.data.preprocessing.hook_results import checked_samples
from pipeline.data.preprocessing.processor_check import holds_all, range_warning
from pipeline.data.sampling import Subset
from pipeline.data.sources.splits import Split
from pipeline.data.store import Store, relabel, write_batches
from pipeline.hooks.hook import Hook
from pipeline_runtime.batching import Batch
from pipeline_runtime.errors import PipelineError, noting

FACTS_FILE = "facts.json"
_LIBRARIES = (
    "datasets",
    "pillow",
    "numpy",
    "transformers",
    "timm",
    "torchvision",
    "soundfile",
    "soxr",
)
_SELECTION_OPTIONS = {
    "seed",
    "image_column",
    "text_columns",
    "max_length",
    "prompts",
    "corpus_size",
    "candidates",
    "label_column",
    "labels",
    "label_map",
    "label_template",
    "label_offset",
    "ignore_index",
    "skip_unreadable",
}


class Preprocessor(DataConfig):
    @property
    def batcher(self) -> Hook | None:
        """Return the hook that makes batches of the stored samples, if there is one."""
        return self.dataloader

    @property
    def last_hook(self) -> Hook:
        """Return the hook that the stored samples come from."""
        return self.pre_process

    @property
    def maker(self) -> str:
        """Name the hook or the source that is to blame for a faulty sample."""
        return str(self.last_hook if self.last_hook.place else self.source)

    def key(self, role: Subset) -> list[Any]:
        options = self.options
        return [
            [role, options.calibration.split, options.evaluation.split],
            [options.calibration.size, role == "evaluation" and options.evaluation.size],
            [self.source.fingerprint, self.replaces_recipe_source, self.shares_source],
            self.evaluated_label,
            options.model_dump(include=_SELECTION_OPTIONS),
            [self.model.model_dump(), self.processor_fingerprint],
            [self.pre_process.name, self.pre_process.fingerprint],
            code_digest(*_LIBRARIES),
        ]

    def write(self, role: Subset, folder: Path) -> None:
        # The rows stay mapped until this returns, so the cache removes their folder afterwards.
        drawn = draw(self, role, Path(mkdtemp(dir=folder)), self.match)
        rows, processor = self.rows_for_hook(drawn), self.processor()
        label = drawn.label_column or self.options.label_column
        tracer = Tracer(label, len(rows), self.evaluated_label)

        def write(rows: Any) -> None:
            samples = self._through_hook(role, rows, processor, tracer)
            write_batches(folder, track(samples, f"Preprocessing {role} data", len(rows)))

        try:
            write(tracer.watched(rows))
        except PipelineError as error:
            # A dataset that is watched cannot be turned into a stream.
            if not isinstance(error.__cause__, NotImplementedError):
                raise
            write(rows)
        main, stored, odd_range = self.model.inputs[0], Store(folder), None
        if main.role == "image" and (self.options.pre_process or main.name in drawn.columns):
            odd_range = range_warning(stored, processor, main.name)
        facts = {
            "fits_processor": not odd_range and self._is_plain(stored, drawn, processor),
            "split": drawn.split,
            "columns": [*map(str, drawn.columns)],
            "class_names": drawn.class_names,
            "label_match": self.settle_labels(drawn, tracer, folder),
            "skipped": drawn.images.skipped,
            "warnings": [
                *drawn.notes,
                *self.hook_warnings(drawn, tracer, folder),
                *filter(None, [odd_range]),
                *self._image_warnings(drawn),
            ],
        }
        write_origins(folder, tracer.origins())
        write_json(folder / FACTS_FILE, facts)

    def _through_hook(
        self, role: Subset, rows: Any, processor: Any, tracer: Tracer
    ) -> Iterator[Batch]:
        with noting(lambda: f"{role} data from {self.source}{tracer.last_row()}"):
            result = self.pre_process(rows, size=len(rows), processor=processor)
        with noting(lambda: f"{role} data from {self.source}, {tracer.next_sample()}"):
            yield from tracer.noted(self.samples_in(result))

    def match(self, own: Labels, split: Split) -> tuple[Labels | None, str]:
        """Return the labels that replace the rows' own, if any do, and how they were matched."""
        if dense := self.label_rule.dense:
            is_read = dense.read and self.options.labels != "none"
            made = dense.read(split, self.model, self.options) if dense.read and is_read else None
            return made, made.method if made else "value"
        if self.label_rule.read:
            if self.options.labels == "none":
                return Labels([None] * len(own.values)), "none"
            labels = self.label_rule.read(split, self.model, self.options)
            is_empty = all(value is None for value in labels.values)
            return labels, "none" if is_empty else labels.method
        if not self.label_rule.is_class:
            return None, "none"
        wanted = Labels([None] * len(own.values)) if self.options.labels == "none" else own
        return match_labels(wanted, self.model, self.options)

    def rows_for_hook(self, drawn: Drawn) -> Any:
        return drawn.rows

    def samples_in(self, result: Any) -> Iterator[Batch]:
        """Check what the pre-process hook returned, and yield its samples."""
        return checked_samples(self.pre_process, result, self.model, self.label_rule)

    def settle_labels(self, drawn: Drawn, tracer: Tracer, folder: Path) -> str:
        """Finish the stored samples' labels, and return how they were matched."""
        if not (dense := self.label_rule.dense):
            return drawn.label_match
        labels = [label for label in Store(folder).labels if label is not None]
        if not labels or self.options.labels == "none":
            relabel(folder, lambda label: None)
            return "none"
        if dense.settle:
            relabel(folder, dense.settle(labels, self.model, self.options))
        return drawn.label_match

    def hook_warnings(self, drawn: Drawn, tracer: Tracer, folder: Path) -> Iterator[str]:
        hook = self.pre_process
        if hook.place and (count := len(Store(folder))) < len(drawn.rows):
            yield f"Hook {hook.name!r} gave only {count} samples for {len(drawn.rows)} rows."

    def _is_plain(self, stored: Store, drawn: Drawn, processor: Any) -> bool:
        """Tell whether the samples are the same as they would be without the recipe's hooks."""
        if not (plain := self.plain_pre_process) or plain is self.last_hook:
            return True

        def samples() -> Iterator[Batch]:
            made = plain(drawn.rows, size=len(drawn.rows), processor=processor)
            yield from checked_samples(plain, made, self.model, None)

        return holds_all(stored, samples())

    def _image_warnings(self, drawn: Drawn) -> Iterator[str]:
        hook = self.pre_process
        if drawn.images.deep and hook.place:
            yield (
                f"Hook {hook.name!r} got images with more than 8 bits, such as "
                f"{drawn.images.deep}. The processor and convert() scale their values, but "
                "np.asarray() does not."
            )
