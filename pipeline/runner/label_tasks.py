"""Choosing a task by the data's labels, where the model alone does not say what it is for.

A map for each image may hold classes, depths or a picture, and only masks tell them apart.
"""

from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from pipeline.core.cache import Cache, read_json, write_json
from pipeline.core.fingerprint import code_digest
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.drawing import reading
from pipeline.data.sampling import choose_splits
from pipeline.data.sources.image_columns import ImageColumns
from pipeline.data.sources.source import Source
from pipeline.hooks.hook import Hook
from pipeline.runner.data_plan import FoundRows
from pipeline.tasks import TASKS
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import DEFAULT_TASK, Signature

_ROWS = 16
_SEGMENTATION, _CUSTOM = "semantic-segmentation", "custom"


def with_task_of_labels(
    model: Signature,
    rows: FoundRows,
    cache: Cache,
    named: str | None,
    metrics: Sequence[Hook] = (),
    is_post_processed: bool = False,
) -> Signature:
    """Replace a guessed classifier's task, if it would leave the labels unused."""
    if not (TASKS[model.task].is_classifier and rows.source) or rows.options.labels == "none":
        return model
    if model.map_shape and named != DEFAULT_TASK and not rows.unreachable:
        segmenter = _as(_SEGMENTATION, model)
        source = TASKS[_SEGMENTATION].source(rows.source, rows.ignored)
        if _fits(segmenter, source, rows.options, cache):
            return segmenter
    if not metrics:
        return model
    custom, options = _as(_CUSTOM, model), rows.options
    if not (model.has_classes or is_post_processed):
        return custom
    # A hook may make a class of anything, and a stream would be read once more.
    is_open = options.pre_process or options.dataloader or options.streaming
    return custom if not is_open and _fits(custom, rows.source, options, cache) else model


def _as(task: str, model: Signature) -> Signature:
    return TASKS[task].complete(model.model_copy(update={"task": task}))


def _fits(model: Signature, source: Source, options: DataOptions, cache: Cache) -> bool:
    """Tell whether the first evaluation rows have labels for the model's task."""
    task = TASKS[model.task]

    def build(folder: Path) -> None:
        scratch = Path(mkdtemp(dir=folder))
        with reading(source):
            splits = source.open(scratch)
            names = choose_splits([*splits], options, True, "evaluation", source.usual_splits)
            split = splits[names["evaluation"]]
            split.fit_to(model, bool(options.pre_process))
            numbers = [*range(min(len(split.labels(None).values), _ROWS))]
            images = ImageColumns(options.skip_unreadable)
            some: Any = numbers and split.take(numbers, None, None, images, scratch)
            write_json(folder / "fits.json", bool(numbers) and task.fits_rows(some, model, options))

    key = [source.fingerprint, model.model_dump(), options.model_dump(), code_digest()]
    return bool(read_json(cache.entry("labels", key, build, quiet=True) / "fits.json"))


def require_called(metrics: Sequence[Hook], reason: str) -> None:
    """Refuse metric hooks that cannot be called, since the verdict would ignore them."""
    for hook in metrics:
        raise PipelineError(
            f"metrics: {hook} would never be called, because {reason}. Give it labelled data, "
            "set task to 'custom' for labels that only it reads, or remove it from metrics."
        )
