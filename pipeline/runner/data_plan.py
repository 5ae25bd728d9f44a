"""From a recipe's ``data`` section to the data configs of calibration and evaluation."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.compat.preprocessor import rows_maker, suiting_hooks
from pipeline.core.cache import Cache
from pipeline.core.progress import say
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.prepare import DataPlan
from pipeline.data.preprocessing.preprocessor import Preprocessor
from pipeline.data.sources.find import builtin_sample, find_source, synthetic_source
from pipeline.data.sources.source import MissingSourceError, Source, UnreachableError
from pipeline.hooks.hook import Hook
from pipeline.models.spec import ModelSpec
from pipeline.recipe.hooks import Hooks
from pipeline.recipe.schema import Recipe
from pipeline.tasks import TASKS
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import Signature


@dataclass(frozen=True)
class FoundRows:
    """What is known of the data before the model is."""

    options: DataOptions
    source_replaced: bool
    ignored: set[Path]
    source: Source | None = None
    """The data's source, or ``None`` for synthetic inputs."""
    unreachable: str | None = None

    def find(self, dataset: Hook | None, pre_process: Hook | None, field: str) -> Source | None:
        if self.options.made_up is not None:
            return None
        is_used = dataset and (dataset.asks_for("source") or not self.source_replaced)
        try:
            return find_source(
                self.options,
                dataset if is_used else None,
                self.ignored,
                partial(rows_maker, dataset, pre_process),
            )
        except MissingSourceError as error:
            raise PipelineError(f"{field}.source: {error}") from error


def find_rows(
    recipe: Recipe, hooks: Hooks, source_replaced: bool, cache: Cache, is_live: bool = False
) -> FoundRows:
    options = recipe.data
    rows = FoundRows(options, source_replaced, {cache.root, Path(str(recipe.output))})
    if is_live:
        # A loader replaces every source, and is read once the model can say what it takes.
        calibration = options.calibration.model_copy(update={"data": None})
        return replace(rows, options=options.model_copy(update={"calibration": calibration}))
    reason = "the recipe names no data.source"
    try:
        if options.is_named:
            return replace(rows, source=rows.find(hooks.dataset, hooks.pre_process, "data"))
    except PipelineError as error:
        if not options.fallback or not isinstance(error.__cause__, UnreachableError):
            raise
        reason = str(error.__cause__)
    say(f"The dataset cannot be reached: {reason}. Using the built-in sample.", "yellow")
    calibration = options.calibration.model_copy(update={"data": None})
    unset = {"image_column": None, "label_column": None, "calibration": calibration}
    options = options.model_copy(update=unset)
    return replace(rows, options=options, source=builtin_sample(), unreachable=reason)


def plan_data(
    rows: FoundRows, model: ModelSpec, fed: Signature, hooks: Hooks, calibrate: bool, cache: Cache
) -> DataPlan:
    """Plan the evaluation and calibration data. ``fed`` has the shapes that samples must have."""
    options, task = rows.options, TASKS[fed.task]
    if not model.trained or (task.label_rule.lacks_classes(fed) and not hooks.post_process):
        options = options.model_copy(update={"labels": "none"})

    def processor(is_for_user: bool) -> Any:
        """Return the processor. A user's code gets the library's own, to call anything it has."""
        found = model.library_processors(fed) if is_for_user else model.processors(fed, cache)
        return found.for_inputs(fed)

    def config(
        options: DataOptions, source: Source | None, named: Hook | None, loader: Hook | None
    ) -> Preprocessor:
        source = source or synthetic_source(options.made_up or {}, fed)
        source = source.corpus if source.corpus and task.label_rule.has_corpus else source
        own = task.default_pre_process(fed, options)
        plain = Preprocessor(
            source=task.source(source, rows.ignored),
            options=options,
            model=fed,
            pre_process=named or own,
            plain_pre_process=own,
            dataloader=loader,
            label_rule=task.label_rule,
            processor=partial(processor, is_for_user=bool(named) or not task.is_built_in),
            processor_fingerprint=model.preprocessing_fingerprint,
            replaces_recipe_source=rows.source_replaced or rows.unreachable is not None,
            shares_source=not options.calibration.data,
        )
        return suiting_hooks(plain, named is not None)

    evaluation = config(options, rows.source, hooks.pre_process, hooks.dataloader)
    if not (calibrate and options.calibration.data):
        return DataPlan(evaluation, evaluation, cache)
    own, named = options.for_calibration(), hooks.calibration_pre_process
    source = replace(rows, options=own).find(
        hooks.calibration_dataset, named, "data.calibration.data"
    )
    calibration = config(own, source, named, hooks.calibration_dataloader)
    is_same = calibration.source.fingerprint == evaluation.source.fingerprint
    evaluation, calibration = (replace(f, shares_source=is_same) for f in (evaluation, calibration))
    return DataPlan(evaluation, replace(calibration, evaluated_label=options.label_column), cache)
