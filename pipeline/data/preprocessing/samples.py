"""Drawn rows, through the pre-process hook, into a folder of samples."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.core.cache import write_json
from pipeline.core.errors import PipelineError
from pipeline.core.progress import track
from pipeline.data.labels.raw import are_unchanged
from pipeline.data.origins import Tracer, write_origins
from pipeline.data.preprocessing.config import DataConfig
from pipeline.data.preprocessing.drawing import Drawn, draw
from pipeline.data.preprocessing.hook_results import checked_batches, checked_samples, one_by_one
from pipeline.data.preprocessing.value_range import range_warning
from pipeline.data.sampling import Role
from pipeline.data.store import Batch, Store, relabel, write_batches
from pipeline.hooks.faults import noting

FACTS_FILE = "facts.json"


def preprocess(config: DataConfig, role: Role, folder: Path) -> None:
    with TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        drawn = draw(config, role, Path(scratch))
        count, processor = len(drawn.rows), config.processor()
        tracer = Tracer(drawn.label_column or config.options.label_column, count)

        def write(rows: Any) -> None:
            samples = _through_hooks(config, role, rows, processor, tracer)
            write_batches(folder, track(samples, f"Preprocessing {role} data", count))

        try:
            write(tracer.watched(drawn.rows))
        except PipelineError as error:
            # A dataset that is watched cannot be turned into a stream.
            if not isinstance(error.__cause__, NotImplementedError):
                raise
            write(drawn.rows)
    facts = {
        "split": drawn.split,
        "label_match": _settle_labels(config, drawn, tracer, folder),
        "skipped": drawn.images.skipped,
        "warnings": list(_warnings(config, drawn, tracer, folder)),
    }
    write_origins(folder, tracer.origins())
    write_json(folder / FACTS_FILE, facts)


def _through_hooks(
    config: DataConfig, role: Role, rows: Any, processor: Any, tracer: Tracer
) -> Iterator[Batch]:
    hook, loader = config.pre_process, config.early_loader
    rule = None if hook.foreign and config.options.labels == "none" else config.label_rule
    with noting(lambda: f"{role} data from {config.source}{tracer.last_row()}"):
        result = hook(rows, size=len(rows), processor=processor)
    with noting(lambda: f"{role} data from {config.source}, {tracer.next_sample()}"):
        if loader:
            dataset = result if hook.foreign else list(hook.items(result))
            batches = loader(dataset, batch_size=config.options.batch_size)
            yield from tracer.noted(
                one_by_one(checked_batches(loader, batches, config.model, rule))
            )
        else:
            yield from tracer.noted(checked_samples(hook, result, config.model, rule))


def _settle_labels(config: DataConfig, drawn: Drawn, tracer: Tracer, folder: Path) -> str:
    """Map the labels that a foreign hook handed on unchanged. Gives how they were matched."""
    given = Store(folder).labels if config.pre_process.foreign else []
    if all(label is None for label in given):
        return drawn.label_match
    classes = drawn.classes
    if not classes or not are_unchanged(given, tracer.labels_read(), drawn.own_labels, classes):
        return "hook"
    relabel(folder, classes)
    return drawn.label_match


def _warnings(config: DataConfig, drawn: Drawn, tracer: Tracer, folder: Path) -> Iterator[str]:
    hook = config.pre_process
    if hook.foreign and not tracer.has_read:
        yield (
            f"Hook {hook.name!r} read none of the rows that it was given. If it keeps a "
            "cache of its own, the samples may be those of an earlier run."
        )
    is_image = config.model.task == "image-classification" and config.options.pre_process
    if is_image and (
        text := range_warning(Store(folder), config.processor(), config.model.names[0])
    ):
        yield text
    if hook.place and not hook.foreign and (count := len(Store(folder))) < len(drawn.rows):
        yield f"Hook {hook.name!r} gave only {count} samples for {len(drawn.rows)} rows."
    if drawn.images.deep and hook.place:
        yield (
            f"Hook {hook.name!r} got images with more than 8 bits, such as {drawn.images.deep}. "
            "The processor and convert() scale their values, but np.asarray() does not."
        )
