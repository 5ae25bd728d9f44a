"""The model and the data that a recipe names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from pipeline.batching import MASK
from pipeline.cache import Cache
from pipeline.checkpoints import find_checkpoint
from pipeline.data.options import DataOptions
from pipeline.data.prepare import DataPlan, Prepared
from pipeline.data.sources import (
    Source,
    UnreachableError,
    builtin_sample,
    find_source,
    made_up_source,
)
from pipeline.errors import PipelineError
from pipeline.evaluate.metrics import Scorer
from pipeline.models import find_model
from pipeline.models.processors import load_processor
from pipeline.models.spec import ModelSpec
from pipeline.passes.chain import Context, needs_calibration
from pipeline.passes.fixed_signature import fixed_signature
from pipeline.passes.options import FixShapes
from pipeline.progress import say
from pipeline.recipe.hooks import Hooks
from pipeline.recipe.schema import Recipe
from pipeline.registry import Hook
from pipeline.report.model import DataSummary, Selected
from pipeline.signature import Signature
from pipeline.tasks import TASKS, default_pre_process
from pipeline.tasks.task import Setting

_PROBED_TOKENS = 10


@dataclass(frozen=True)
class Inputs:
    model: ModelSpec
    signature: Signature
    options: DataOptions
    source: Source
    unreachable: str | None
    """Why the built-in sample stands in for the recipe's source, if it does."""
    calibration: Prepared | None
    evaluation: Prepared
    plan: DataPlan
    uses_dataset_hook: bool
    notes: Sequence[str] = ()

    @property
    def is_real(self) -> bool:
        """Whether the evaluation data can pass or fail a model."""
        return not self.unreachable and self.options.made_up is None

    @property
    def uses_labels(self) -> bool:
        return self.model.trained and not self.unreachable and self.options.labels != "none"

    @property
    def why_unmeasured(self) -> str:
        if self.unreachable:
            use = "calibrated and evaluated" if self.calibration else "evaluated"
            return f"the model was {use} on the built-in sample, which has no labels"
        if not self.is_real:
            return "the inputs were made up"
        if not self.model.trained:
            return "the model has random weights"
        if TASKS[self.signature.task].class_labels and (self.signature.class_count or 0) < 2:
            return "the first output is not a row of class scores"
        return "the data has no labels for this task"

    def scorer(self, hooks: Hooks) -> Scorer:
        data = self.evaluation.data
        return Scorer(self.signature, data, self.uses_labels, hooks.post_process, hooks.metrics)

    def context(self, cache: Cache) -> Context:
        some = [batch.arrays for batch in islice(self.evaluation.samples.store, 32)]
        shapes = {}
        for spec in self.signature.dense_inputs:
            shape = max(arrays[spec.name].shape[1:] for arrays in some)
            # A fixed short length keeps the optimizer's key the same when the texts change.
            is_text = isinstance(spec.shape[-1], str) and MASK in self.signature.names
            shapes[spec.name] = (
                (*shape[:-1], min(shape[-1], _PROBED_TOKENS)) if is_text and shape else shape
            )
        calibration = self.calibration.data if self.calibration else None
        return Context(self.model, self.signature, shapes, calibration, cache)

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
        yield from self.notes
        if self.calibration and self.options.for_calibration().made_up is not None:
            yield "The model was calibrated on made-up inputs. Use --data before you ship it."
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
        if self.evaluation.warning:
            yield self.evaluation.warning
        if count := self.evaluation.duplicates:
            yield f"{count} evaluation samples were left out because calibration holds them too."
        labels = self.evaluation.data.store.labels
        if 0 < (count := labels.count(None)) < len(labels):
            yield f"{count} evaluation samples have no label and count towards agreement only."


def gather_inputs(recipe: Recipe, hooks: Hooks, source_replaced: bool, cache: Cache) -> Inputs:
    options, unreachable = recipe.data, None
    ignored = {cache.root, Path(str(recipe.output))}

    def find(options: DataOptions, hook: Hook | None, pre_process: Hook | None) -> Source | None:
        is_found = options.made_up is None
        return find_source(options, hook, ignored, pre_process) if is_found else None

    hook = _still_used(hooks.dataset, source_replaced)
    try:
        source = find(options, hook, hooks.pre_process)
    except UnreachableError as error:
        if not options.fallback:
            raise PipelineError(f"data.source: {error}") from error
        source, unreachable = builtin_sample(), str(error)
        say(f"The dataset cannot be reached: {error}. Using the built-in sample.", "yellow")
        calibration_size = options.calibration.model_copy(update={"data": None})
        unset = {"image_column": None, "label_column": None, "calibration": calibration_size}
        options = options.model_copy(update=unset)

    checkpoint = find_checkpoint(recipe.weights, cache) if recipe.weights else None
    model = find_model(recipe.model, recipe.task, checkpoint, recipe.trust_remote_code)
    signature = model.signature(cache)
    task = TASKS[signature.task]
    if unreachable and signature.task != "image-classification":
        raise PipelineError(f"data.source: {unreachable}, and the fallback sample has only images")
    if signature.class_count == 1 and hooks.post_process:
        # One logit, which the hook turns into one of two classes.
        signature = signature.model_copy(update={"class_count": 2, "class_names": None})
    has_classes = (signature.class_count or 0) > 1 or hooks.post_process
    if not model.trained or (task.class_labels and not has_classes):
        options = options.model_copy(update={"labels": "none"})

    fixed = next((item for item in hooks.passes if isinstance(item, FixShapes)), None)
    fed = fixed_signature(signature, fixed) if fixed else signature
    source = source or made_up_source(options.made_up or {}, fed)
    plan = DataPlan(
        source=source,
        options=options,
        replaces_recipe_source=source_replaced or unreachable is not None,
        model=fed,
        pre_process=hooks.pre_process or default_pre_process(Setting(fed, options)),
        label_type=task.label_type,
        processor=lambda: load_processor(model, signature),
        processor_fingerprint=model.preprocessing_fingerprint,
        dataloader=hooks.dataloader,
        cache=cache,
        skips_pre_process=_skips_pre_process(hooks.pre_process, hook, hooks.dataloader),
    )
    calibrate = needs_calibration(hooks.passes) or recipe.tune is not None
    if calibrate and options.calibration.data:
        own, loader = options.for_calibration(), hooks.calibration_dataloader
        own_hook = _still_used(hooks.calibration_dataset, source_replaced)
        named = hooks.calibration_pre_process
        own_source = find(own, own_hook, named) or made_up_source(own.made_up or {}, fed)
        plan = replace(plan, shares_source=own_source.fingerprint == source.fingerprint)
        own_plan = replace(
            plan,
            source=own_source,
            options=own,
            pre_process=named or default_pre_process(Setting(fed, own)),
            skips_pre_process=_skips_pre_process(named, own_hook, loader),
            dataloader=loader,
        )
        plan = replace(plan, calibration_plan=own_plan)
    elif options.calibration.data:
        plan = replace(plan, shares_source=False)
    prepared = plan.prepare(calibrate)
    inputs = Inputs(
        model, signature, options, source, unreachable, *prepared, plan, bool(hook), hooks.notes
    )
    if inputs.uses_labels and task.class_labels and not hooks.post_process:
        largest = max(filter(None, inputs.evaluation.data.store.labels), default=0)
        if largest >= (signature.class_count or 0):
            raise PipelineError(
                f"data: a sample has the label {largest}, but the model has "
                f"{signature.class_count} classes, counted from 0"
            )
    return inputs


def _still_used(dataset: Hook | None, source_replaced: bool) -> Hook | None:
    return dataset if dataset and (dataset.asks_for("source") or not source_replaced) else None


def _skips_pre_process(named: Hook | None, *neighbours: Hook | None) -> bool:
    return named is None and any(hook and hook.foreign for hook in neighbours)
