"""The model and the data that a recipe names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.cache import Cache
from pipeline.data.options import DataOptions
from pipeline.data.prepare import DataPlan, Prepared
from pipeline.data.sources import Source, UnreachableError, builtin_sample, find_source
from pipeline.errors import PipelineError
from pipeline.models import find_model
from pipeline.models.spec import ModelSpec
from pipeline.passes.chain import Context, needs_calibration
from pipeline.progress import say
from pipeline.recipe.hooks import Hooks
from pipeline.recipe.schema import Recipe
from pipeline.report.model import DataSummary, Selected
from pipeline.signature import Arrays, Signature
from pipeline.tasks import default_pre_process, infer_task


@dataclass(frozen=True)
class Inputs:
    model: ModelSpec
    signature: Signature
    task: str
    options: DataOptions
    source: Source
    unreachable: str | None
    """Why the built-in sample stands in for the recipe's source, if it does."""
    calibration: Prepared | None
    evaluation: Prepared
    labels: list[int | None]

    @property
    def why_unmeasured(self) -> str:
        if self.unreachable:
            use = "calibrated and evaluated" if self.calibration else "evaluated"
            return f"the model was {use} on the built-in sample, which has no labels"
        if not self.model.trained:
            return "the model has random weights"
        if any(label is not None for label in self.labels):
            return "the first output is not a row of class scores, and no post_process is named"
        return "the data has no labels"

    def context(self, cache: Cache) -> Context:
        example = self.evaluation.data.store[0].arrays
        return Context(
            model=self.model,
            signature=self.signature,
            sample_shapes={name: array.shape[1:] for name, array in example.items()},
            calibration=self.calibration.data if self.calibration else None,
            cache=cache,
        )

    def summary(self) -> DataSummary:
        def selected(part: Prepared) -> Selected:
            return Selected(split=part.split, n=part.data.sample_count)

        return DataSummary(
            source=self.source.name,
            fallback=self.unreachable is not None,
            label_match=self.evaluation.label_match,
            calibration=selected(self.calibration) if self.calibration else None,
            evaluation=selected(self.evaluation),
        )

    def warnings(self) -> Iterator[str]:
        if self.unreachable:
            made = "calibrated on the built-in sample" if self.calibration else "not calibrated"
            yield (
                f"The dataset could not be reached: {self.unreachable}. The model was {made}, and "
                "top-1 was not measured. Run again with --data before you ship it."
            )
            return
        for role, part in (("calibration", self.calibration), ("evaluation", self.evaluation)):
            asked = getattr(self.options, role)
            if part and "size" in asked.model_fields_set and part.data.sample_count < asked.size:
                yield f"Only {part.data.sample_count} of {asked.size} {role} samples exist."
        if count := self.evaluation.duplicates:
            yield f"{count} evaluation samples were left out because calibration holds them too."
        if 0 < (count := self.labels.count(None)) < len(self.labels):
            yield f"{count} evaluation samples have no label and count towards agreement only."


def gather_inputs(recipe: Recipe, hooks: Hooks, source_replaced: bool, cache: Cache) -> Inputs:
    options, unreachable = recipe.data, None
    reads_source = hooks.dataset and hooks.dataset.asks_for("source")
    try:
        source = find_source(
            options, hooks.dataset if reads_source or not source_replaced else None
        )
    except UnreachableError as error:
        if not options.fallback:
            raise PipelineError(f"data.source: {error}") from error
        source, unreachable = builtin_sample(), str(error)
        say(f"The dataset cannot be reached: {error}. Using the built-in sample.", "yellow")
        options = options.model_copy(update={"image_column": None, "label_column": None})

    model = find_model(recipe.model)
    signature = model.signature(cache)
    if not model.trained:
        options = options.model_copy(update={"labels": "none"})
    task = recipe.task or infer_task(signature)

    def processor(image: Any) -> Arrays:
        if model.image_processor is None:
            raise PipelineError(
                f"model: {model.name} has no image preprocessing config. Put its "
                "preprocessor_config.json beside it, or name a hook in data.pre_process."
            )
        return {signature.inputs[0].name: model.image_processor(image)}

    calibration, evaluation = DataPlan(
        source=source,
        options=options,
        replaces_recipe_source=source_replaced or unreachable is not None,
        model=signature,
        pre_process=hooks.pre_process or default_pre_process(task, signature, options),
        processor=processor,
        processor_fingerprint=model.preprocessing_fingerprint,
        dataloader=hooks.dataloader,
        cache=cache,
    ).prepare(calibrate=needs_calibration(hooks.passes))

    labels = evaluation.data.store.labels
    if unreachable or options.labels == "none":
        labels = [None] * len(labels)
    largest = max((label for label in labels if label is not None), default=0)
    if signature.class_count and largest >= signature.class_count and not hooks.post_process:
        raise PipelineError(
            f"data: a sample has the label {largest}, but the model has {signature.class_count} "
            "classes, counted from 0"
        )
    return Inputs(
        model, signature, task, options, source, unreachable, calibration, evaluation, labels
    )
