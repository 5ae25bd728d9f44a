"""The model of a run. A live module and a loader can only be understood together."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.core.cache import Cache
from pipeline.core.run_scope import scratch_folder
from pipeline.data.options import DataOptions
from pipeline.data.sources.fields import Fields, fields_of, is_raw
from pipeline.data.sources.image_columns import ImageColumns
from pipeline.data.sources.layout import SampleLayout
from pipeline.data.sources.loader import LoaderRows, read_loaders
from pipeline.data.sources.source import Source
from pipeline.models.calling import Call, find_call
from pipeline.models.checkpoints import find_checkpoint
from pipeline.models.find import find_model
from pipeline.models.live import LiveModel, ready_to_export, saved_folder, writes_from_images
from pipeline.models.live_towers import LiveTowers, is_taken_apart
from pipeline.models.spec import ModelSpec
from pipeline.recipe.schema import Recipe
from pipeline.runner.data_plan import FoundRows
from pipeline.runner.feed import layout_for, loader_source
from pipeline.runner.live import Live
from pipeline.tasks import TASKS
from pipeline_runtime.errors import PipelineError, failing_as, listing, noting
from pipeline_runtime.modalities.columns import CAPTION_COLUMNS, find_column
from pipeline_runtime.preprocessing.processors import Processors
from pipeline_runtime.signature import Signature, TensorSpec

_ROWS_TO_LEARN_FROM = 64
# A loader's rows are written to disk before their size is known.
_MOST_ROWS_TO_TRAIN_ON = 4096
# This task reads plain text too. Whether the module's own does is checked once that is known.
_NOT_YET_KNOWN = Signature(
    inputs=(TensorSpec(name="", dtype="float32", shape=("batch",)),), task="fill-mask"
)


def load_model(
    recipe: Recipe, live: Live, rows: FoundRows, cache: Cache, to_train: int
) -> tuple[ModelSpec, FoundRows]:
    """Return the model, and the rows with any live loader as their source."""
    model = _find_model(recipe, live, cache)
    # Only the data shows how a module is called, unless that is one of two towers.
    unknown = model if type(model) is LiveModel else None
    if live.data is None:
        return model, _learn_from_source(unknown, rows) if unknown else rows
    options, spare = recipe.data, recipe.tune.samples if recipe.tune else 0
    spare += min(to_train, _MOST_ROWS_TO_TRAIN_ON)
    if unknown:
        read = _learn_from_loader(unknown, live.data, options, spare)
    else:
        fit = partial(_layout, model, model.signature(cache), options.label_column)
        read = read_loaders(live.data, options, spare, fit)
    source = loader_source(str(options.source), read, is_models_own=bool(unknown))
    return model, replace(rows, source=source)


def _find_model(recipe: Recipe, live: Live, cache: Cache) -> ModelSpec:
    checkpoint = find_checkpoint(recipe.weights, cache) if recipe.weights else None
    if live.module is None:
        return find_model(recipe.model, recipe.task, checkpoint, recipe.trust_remote_code)
    module = ready_to_export(live.module, checkpoint)
    if is_taken_apart(module, recipe.task):
        return LiveTowers(module, recipe.task, recipe.trust_remote_code)
    if recipe.task:
        may_generate = TASKS.find(recipe.task, "task").runner == "autoregressive"
    else:
        # Otherwise a loader's batches are for ``forward``.
        may_generate = writes_from_images(module) or live.data is None
    if not (folder := saved_folder(module, may_generate)):
        return LiveModel(module, recipe.task, recipe.trust_remote_code)
    model = find_model(str(folder), recipe.task, None, recipe.trust_remote_code)
    model.name = type(module).__name__
    return model


def _layout(
    model: ModelSpec, signature: Signature, named_label: str | None, sample: Fields
) -> SampleLayout:
    """Find a sample's inputs and its label. A text to be written may come as its tokens."""
    layout, task = layout_for(signature, named_label, sample), TASKS[signature.task]
    if not (task.decodes_tokens and task.predicts_words and model.tokenizer is not None):
        return layout
    label = layout.label or find_column(sample, CAPTION_COLUMNS)
    return replace(layout, label=label, decode=Processors(model.name, model.tokenizer).decode)


def _learn_from_loader(model: LiveModel, data: Any, options: DataOptions, spare: int) -> LoaderRows:
    calls: list[Call] = []

    def fit(sample: Fields) -> SampleLayout:
        with _advising_to_generate(model.module):
            calls.append(find_call(model.module, sample, options.label_column))
        return calls[-1].layout

    read = read_loaders(data, options, spare, fit)
    if read.layout:
        model.learn(calls[0], read.splits["calibration"], read.splits["evaluation"])
    else:
        _learn_from_processor(model, read.splits["evaluation"][0])
    return read


def _advising_to_generate(module: Any) -> AbstractContextManager[None]:
    """Say what to do if batches for training, which have no decoder inputs, do not fit."""
    if hasattr(module, "can_generate") and module.can_generate():
        tasks = [name for name, task in TASKS.items() if task.runner == "autoregressive"]
        return noting(lambda: f"to have it generate, set task to one of {listing(tasks)}")
    return nullcontext()


def _learn_from_source(model: LiveModel, rows: FoundRows) -> FoundRows:
    if rows.source is None:
        raise PipelineError("data.made_up: a module does not say what it takes. Pass data=.")
    options, samples = rows.options, _first_rows(rows.source, rows.options)
    try:
        call = find_call(model.module, samples[0], options.label_column)
    except PipelineError:
        if not is_raw(samples[0]):
            raise
        _learn_from_processor(model, samples[0])
        return rows
    # The source's rows reach the model as they are, with any padding.
    layout = replace(call.layout, trims=False)
    model.learn(call, [layout.row(sample) for sample in samples])
    if layout.label and not layout.label.isdigit():
        options = options.model_copy(update={"label_column": layout.label})
    return replace(rows, options=options)


def _first_rows(source: Source, options: DataOptions) -> list[Fields]:
    with failing_as(f"data: cannot read {source}"):
        scratch, images = scratch_folder(), ImageColumns(options.skip_unreadable)
        split = next(iter(source.open(scratch).values()))
        split.fit_to(_NOT_YET_KNOWN, is_for_hook=True)
        numbers = range(min(len(split.labels(None).values), _ROWS_TO_LEARN_FROM))
        if not numbers:
            raise PipelineError(f"data: {source} has no rows")
        return [*map(fields_of, split.take([*numbers], None, None, images, scratch))]


def _learn_from_processor(model: LiveModel, raw: Fields) -> None:
    call = find_call(model.module, sample := model.sample_to_try(raw), None)
    longer = model.sample_to_try(raw, seconds=2)
    model.learn(call, [call.layout.row(sample)], [call.layout.row(longer)])
