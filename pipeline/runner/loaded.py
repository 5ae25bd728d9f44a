"""The model of a run. A live module and a loader can only be understood together."""

from dataclasses import replace
from functools import partial

from pipeline.core.cache import Cache
from pipeline.core.run_scope import scratch_folder
from pipeline.data.options import DataOptions
from pipeline.data.sources.fields import Fields, fields_of
from pipeline.data.sources.image_columns import ImageColumns
from pipeline.data.sources.layout import Layout
from pipeline.data.sources.source import Source
from pipeline.models.calling import Call, find_call
from pipeline.models.checkpoints import find_checkpoint
from pipeline.models.find import find_model
from pipeline.models.live import LiveModel, ready_to_export, saved_folder
from pipeline.models.spec import ModelSpec
from pipeline.recipe.schema import Recipe
from pipeline.runner.data_plan import Rows
from pipeline.runner.feed import Feed, is_raw, layout_for, read_feed
from pipeline.runner.live import Live
from pipeline.tasks import TASKS
from pipeline_runtime.errors import PipelineError, failing_as
from pipeline_runtime.signature import Signature, TensorSpec

_ROWS_TO_LEARN_FROM = 64
_NOT_YET_KNOWN = Signature(inputs=(TensorSpec(name="", dtype="float32", shape=("batch",)),))


def load_model(
    recipe: Recipe, live: Live, rows: Rows, cache: Cache
) -> tuple[ModelSpec, Feed | None, Rows]:
    checkpoint = find_checkpoint(recipe.weights, cache) if recipe.weights else None
    # A loader's batches are for ``forward``.
    may_generate = (
        TASKS.find(recipe.task, "task").runner == "autoregressive"
        if recipe.task
        else live.data is None
    )
    if live.module is None:
        model = find_model(recipe.model, recipe.task, checkpoint, recipe.trust_remote_code)
    elif folder := saved_folder(module := ready_to_export(live.module, checkpoint), may_generate):
        model = find_model(str(folder), recipe.task, None, recipe.trust_remote_code)
        model.name = type(module).__name__
    else:
        own = LiveModel(module, recipe.task, recipe.trust_remote_code)
        if live.data is None:
            return own, None, _learn_from_source(own, rows)
        return own, _learn_from_loader(own, live, recipe), rows
    if live.data is None:
        return model, None, rows
    fit = partial(layout_for, model.signature(cache), recipe.data.label_column)
    return model, read_feed(live.data, recipe, fit, is_models_own=False), rows


def _learn_from_loader(model: LiveModel, live: Live, recipe: Recipe) -> Feed:
    calls: list[Call] = []

    def fit(sample: Fields) -> Layout:
        calls.append(find_call(model.module, sample, recipe.data.label_column))
        return calls[-1].layout

    feed = read_feed(live.data, recipe, fit, is_models_own=True)
    if feed.layout:
        model.learn(calls[0], feed.calibration, feed.evaluation)
    else:
        _learn_from_processor(model, feed.evaluation[0])
    return feed


def _learn_from_source(model: LiveModel, rows: Rows) -> Rows:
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
