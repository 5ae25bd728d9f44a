"""Choosing a task by the data, where the model alone does not say what it is for.

A map for each image may hold classes, depths or a picture, and only the labels tell them apart.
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
from pipeline.tasks.custom import CUSTOM
from pipeline.tasks.guessing import with_exact_task
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import DEFAULT_TASK, Signature

_ROWS = 16


def with_task_for_data(
    model: Signature,
    rows: FoundRows,
    cache: Cache,
    named: str | None,
    metrics: Sequence[Hook] = (),
    is_post_processed: bool = False,
) -> Signature:
    """Return the signature with the task that a run has. ``named`` is the recipe's."""
    model = _with_search_task(with_exact_task(model, is_post_processed), rows)
    if rows.options.ignore_index is not None:
        model = model.model_copy(update={"ignore_index": rows.options.ignore_index})
    if not (TASKS[model.task].is_classifier and rows.source) or rows.options.labels == "none":
        return model
    # A guessed classifier gives way to a task that reads labels which it would leave unused.
    for task in TASKS.values() if named != DEFAULT_TASK and not rows.unreachable else ():
        if task.could_fit(model):
            other = _as(task.name, model)
            if _fits(other, task.source(rows.source, rows.ignored), rows.options, cache):
                return other
    if not metrics:
        return model
    custom, options = _as(CUSTOM, model), rows.options
    if not (model.has_classes or is_post_processed):
        return custom
    # A hook may make a class of anything, and a stream would be read once more.
    is_open = options.pre_process or options.dataloader or options.streaming
    return custom if not is_open and _fits(custom, rows.source, options, cache) else model


def _with_search_task(model: Signature, rows: FoundRows) -> Signature:
    """Choose retrieval or reranking for a BEIR folder, unless the recipe reads it as tables."""
    options, source = rows.options, rows.source
    names_a_table = options.evaluation.split in ("corpus", "queries")
    is_own = names_a_table or options.text_columns or options.label_column or options.pre_process
    if not (source and source.corpus) or is_own or TASKS[model.task].label_rule.has_corpus:
        return model
    if task := next((name for name, task in TASKS.items() if task.searches_with(model)), None):
        return model.model_copy(update={"task": task})
    raise PipelineError(
        f"data.source: {source} is a BEIR folder, which is for a text embedder or a cross-encoder "
        f"with one or two classes, and the model's task is {model.task}. If it is one of those, "
        "set task to 'retrieval' or 'reranking'."
    )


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
