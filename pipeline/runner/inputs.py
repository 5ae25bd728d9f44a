"""The model and the data that a recipe names."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.prepare import DataPlan, Prepared
from pipeline.data.preprocessing.processor_check import holds_all
from pipeline.data.sources.source import Source
from pipeline.evaluate.hooks import require_called
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.options import LatencyOptions
from pipeline.evaluate.roles import with_roles
from pipeline.evaluate.runners import RUNNERS, runner_of
from pipeline.evaluate.samples import single_samples
from pipeline.models.spec import ModelSpec
from pipeline.passes.base import Context, to_train
from pipeline.recipe.hooks import Hooks
from pipeline.recipe.schema import Recipe
from pipeline.report.model import DataSummary, Selected
from pipeline.runner.data_plan import find_rows, plan_data
from pipeline.runner.live import NOTHING_LIVE, Live
from pipeline.runner.loaded import load_model
from pipeline.runner.task_choice import with_task_for_data
from pipeline.tasks import TASKS
from pipeline.tasks.metrics import NO_METRIC
from pipeline.verdict.accuracy import Basis
from pipeline_runtime.batching import MASK, Batch
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.signature import OutputRole, Signature

_PROBED_TOKENS = 10
_PROBED_SIDES = (320, 256)
_FEWEST_TO_CALIBRATE = 16


@dataclass(frozen=True)
class Inputs:
    model: ModelSpec
    signature: Signature
    """The signature, with any shapes that the passes fix. Every stage, fp32 too, is fed those."""
    unreachable: str | None
    """Why the built-in sample stands in for the recipe's source, if it does."""
    calibration: Prepared | None
    evaluation: Prepared
    plan: DataPlan
    has_static_ranges: bool
    training: Prepared | None = None

    def with_training(self, size: int) -> "Inputs":
        """Return these inputs with about this many samples for the passes to train on."""
        if not (size and self.calibration):
            return self
        training = self.plan.prepare_training(size, self.calibration, self.evaluation)
        return replace(self, training=training)

    @property
    def options(self) -> DataOptions:
        return self.plan.evaluation.options

    @property
    def source(self) -> Source:
        return self.plan.evaluation.source

    @property
    def uses_dataset_hook(self) -> bool:
        return self.source.hook is not None

    @property
    def skipped_images(self) -> list[str]:
        return [*(self.calibration.skipped if self.calibration else ()), *self.evaluation.skipped]

    @property
    def is_real(self) -> bool:
        """Whether the evaluation data can pass or fail a model."""
        return not self.unreachable and self.options.made_up is None

    @property
    def uses_labels(self) -> bool:
        return self.model.trained and self.is_real and self.options.labels != "none"

    @property
    def why_unmeasured(self) -> str:
        if self.unreachable:
            use = "calibrated and evaluated" if self.calibration else "evaluated"
            return f"the model was {use} on the built-in sample, which has no labels"
        if not self.is_real:
            return "the inputs were synthetic"
        if not self.model.trained:
            return "the model has random weights"
        if TASKS[self.signature.task].label_rule.lacks_classes(self.signature):
            return "the first output is not a row of class scores"
        if (
            TASKS[self.signature.task].main_metric is NO_METRIC
            and self.evaluation.label_match != "none"
        ):
            return "no metric hook reads the labels"
        if any(isinstance(label, int) for label in self.evaluation.data.store.labels):
            return "the first output was not taken for class scores"
        return "the data has no labels for this task"

    @property
    def basis(self) -> Basis:
        advice = ". Remove that goal to judge the model by its fidelity to fp32 alone"
        if self.uses_labels and len(columns := self.evaluation.columns) > 1:
            names = listing(columns, limit=20)
            advice = f". If one of {names} holds them, set data.label_column{advice}"
        return Basis(
            self.signature,
            self.model.trained,
            self.uses_labels,
            self.is_real,
            self.why_unmeasured,
            advice,
        )

    def batch_sizes(self, options: LatencyOptions) -> tuple[int, ...]:
        """Return the batch sizes to time."""
        fixed = self.signature.fixed_batch
        sizes = options.batch_sizes or (fixed or 1,)
        if fixed and set(sizes) != {fixed}:
            raise PipelineError(f"latency.batch_sizes: the model takes only batches of {fixed}")
        return sizes

    def scorer(
        self, hooks: Hooks, export: Artifact, roles: Mapping[str, OutputRole], cache: Cache
    ) -> Scorer:
        data = self.evaluation.data
        labels = data.store.labels if self.uses_labels else []
        classes = len({label for label in labels if isinstance(label, int)})
        signature = with_roles(self.signature, export.result.output_specs, roles, classes)
        scorer = Scorer(signature, data, self.uses_labels, hooks.post_process, hooks.metrics)
        if not scorer.task.decodes_tokens:
            return scorer
        # A repeated run decodes nothing, and so need not load a tokenizer.
        processors = functools.cache(lambda: self.model.processors(self.signature, cache))
        return replace(
            scorer, decode=lambda tokens, is_raw=False: processors().decode(tokens, is_raw)
        )

    def context(self, cache: Cache) -> Context:
        some = [batch.arrays for batch in islice(self.evaluation.samples.store, 32)]
        shapes = {}
        for spec in self.signature.dense_inputs:
            shape = max(arrays[spec.name].shape[1:] for arrays in some)
            # A fixed short length keeps the optimizer's key the same when the texts change.
            is_open = len(spec.shape) > 1 and isinstance(spec.shape[-1], str)
            is_text = is_open and MASK in self.signature.names
            shapes[spec.name] = (
                (*shape[:-1], min(shape[-1], _PROBED_TOKENS)) if is_text and shape else shape
            )
            if (
                self.signature.inputs[0].role == "image"
                and len({arrays[spec.name].shape[1:] for arrays in some}) > 1
            ):
                # The model takes images of any size, so small ones will do.
                axes = zip(spec.shape[:0:-1], shape[::-1], _PROBED_SIDES, strict=False)
                sides = [min(n, most) if type(axis) is str else n for axis, n, most in axes]
                shapes[spec.name] = (*shape[:-2], *sides[::-1])
            if spec.usual_length:
                shapes[spec.name] = (spec.usual_length, *shape[1:])
        calibration, training = (x.data if x else None for x in (self.calibration, self.training))
        return Context(self.model, self.signature, shapes, calibration, cache, training)

    def _size(self, part: Prepared) -> int:
        return self.plan.evaluation.label_rule.count(part.data.store.labels)

    def summary(self) -> DataSummary:
        def selected(part: Prepared) -> Selected:
            return Selected(split=part.split, n=self._size(part))

        return DataSummary(
            source=self.source.name,
            fallback=self.unreachable is not None,
            label_match=self.evaluation.label_match,
            calibration=selected(self.calibration) if self.calibration else None,
            evaluation=selected(self.evaluation),
            skipped_images=len(self.skipped_images),
            repeats=self.evaluation.repeats,
            columns=list(self.evaluation.columns),
            fits_processor=self._fits_processor(),
        )

    def _fits_processor(self) -> bool:
        data, samples = self.evaluation.data, self.evaluation.samples
        # A dataloader hook may do more than join the samples.
        batched = (Batch(arrays, []) for arrays in single_samples(data))
        is_only_joined = data is samples or holds_all(samples.store, batched)
        return self.evaluation.fits_processor and is_only_joined

    def warnings(self) -> Iterator[str]:
        yield from self.model.warnings
        if self.calibration and self.options.for_calibration().made_up is not None:
            yield "The model was calibrated on synthetic inputs. Use --data before you ship it."
        if self.unreachable:
            made = "calibrated on the built-in sample" if self.calibration else "not calibrated"
            yield (
                f"The dataset could not be reached: {self.unreachable}. The model was {made}, and "
                "top-1 was not measured. Run again with --data before you ship it."
            )
            return
        for role, part in (("calibration", self.calibration), ("evaluation", self.evaluation)):
            asked = getattr(self.options, role)
            count = self._size(part) + len(part.skipped) + part.repeats if part else asked.size
            if "size" in asked.model_fields_set and count < asked.size:
                yield f"Only {count} of {asked.size} {role} samples exist."
        if skipped := self.skipped_images:
            names = listing(skipped, limit=20)
            kind = "Recordings" if self.signature.inputs[0].role == "audio" else "Images"
            yield f"{kind} that cannot be read were skipped, {len(skipped)} in all: {names}."
        yield from self.evaluation.warnings
        data, samples = self.evaluation.data, self.evaluation.samples
        if data.sample_count != samples.sample_count:
            yield f"The dataloader gave {data.sample_count} samples for {samples.sample_count}."
        if count := self.evaluation.duplicates:
            yield f"{count} evaluation samples were left out because calibration holds them too."
        if count := self.evaluation.repeats:
            yield f"{count} evaluation samples are copies of others, and count only once."
        labels = data.store.labels
        if 0 < (count := labels.count(None)) < len(labels):
            yield f"{count} evaluation samples have no label and count towards agreement only."
        count = self.calibration.data.sample_count if self.calibration else 0
        if self.has_static_ranges and count < _FEWEST_TO_CALIBRATE:
            yield (
                f"Calibration saw only {count} samples, so its ranges are probably too narrow. "
                "Use 64 or more."
            )


def gather_inputs(
    recipe: Recipe, hooks: Hooks, source_replaced: bool, cache: Cache, live: Live = NOTHING_LIVE
) -> Inputs:
    # A dataset hook runs before the model is built, which may train on its rows.
    rows = find_rows(recipe, hooks, source_replaced, cache, is_live=live.data is not None)
    training = to_train(hooks.passes)
    model, rows = load_model(recipe, live, rows, cache, training)
    signature = model.signature(cache)
    if rows.source and rows.source.output_kind and not recipe.task:
        kind = rows.source.output_kind(signature)
        signature = signature.model_copy(update={"first_output": kind})
    if (
        rows.unreachable
        and not TASKS[signature.task].input_task(signature).modality.has_builtin_sample
    ):
        raise PipelineError(
            f"data.source: {rows.unreachable}, and the fallback sample has only images"
        )
    signature = with_task_for_data(
        signature, rows, cache, recipe.task, hooks.metrics, hooks.post_process is not None
    )
    signature = _for_its_runner(signature, model, recipe, hooks)
    rows = replace(rows, options=rows.options.with_usual_sizes(TASKS[signature.task].usual_sizes))
    calibrate = bool(training or recipe.tune) or any(x.needs_calibration for x in hooks.passes)
    fed = signature
    for item in hooks.passes:
        fed = item.signature_after(fed)
    if rows.source and rows.source.holds_inputs:
        hooks = replace(hooks, pre_process=None, calibration_pre_process=None)
    plan = plan_data(rows, model, fed, hooks, calibrate, cache)
    has_static_ranges = any(p.quantizer and p.quantizer.has_static_ranges for p in hooks.passes)
    prepared = plan.prepare(calibrate)
    fed = fed.fed_with(prepared[1].samples.store.shapes())
    fed, calibration, evaluation = runner_of(fed).with_data(
        model, *prepared, plan.evaluation.options, cache
    )
    inputs = Inputs(model, fed, rows.unreachable, calibration, evaluation, plan, has_static_ranges)
    if not inputs.uses_labels or all(x is None for x in inputs.evaluation.data.store.labels):
        if inputs.uses_labels and (folder := Path(inputs.source.name)).is_absolute():
            TASKS[signature.task].refuse_unread_labels(folder)
        # This spares the passes. Whether the outputs can be read shows only after them.
        require_called(hooks.metrics, inputs.why_unmeasured)
    if inputs.uses_labels and not hooks.post_process:
        data = inputs.evaluation.data
        TASKS[signature.task].label_rule.check_classes(data.store.labels, signature, data.name_of)
    return inputs.with_training(training)


def _for_its_runner(
    signature: Signature, model: ModelSpec, recipe: Recipe, hooks: Hooks
) -> Signature:
    """Add the runner's settings, and refuse what the recipe asks for and the runner cannot do."""
    runner = RUNNERS[TASKS[signature.task].runner]
    sizes = set(recipe.latency.batch_sizes or ()) - {1}
    needing_one_call = {
        "tune": recipe.tune,
        "data.post_process": hooks.post_process,
        "latency.batch_sizes": sizes and not runner.times_batches,
        **{f"passes.{item.name}": item.needs_one_call for item in hooks.passes},
    }
    for field, is_used in needing_one_call.items():
        if is_used and not runner.takes_one_call:
            raise PipelineError(f"{field}: {runner.kind} cannot have this. Leave it out.")
    return runner.configured(signature, model, recipe.generation, recipe.data.max_length)
