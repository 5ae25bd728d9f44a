"""Measuring one target's stages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from pipeline.core.artifact import Artifact
from pipeline.core.memory import release_memory
from pipeline.core.needs import in_gb, memory_at_hand
from pipeline.core.progress import say
from pipeline.data.store import Store
from pipeline.evaluate.hooks import require_called
from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.latency import at_worst
from pipeline.evaluate.metrics import Metrics, ModelComparison
from pipeline.evaluate.reference import find_reference
from pipeline.evaluate.runners import model_outputs, runner_of
from pipeline.evaluate.settings import SettingsTrial, with_working_replays
from pipeline.passes.base import Pass
from pipeline.passes.chain import apply_passes
from pipeline.passes.order import suited_to
from pipeline.report.interface import interface_of
from pipeline.report.model import (
    Diagnosis,
    Execution,
    Goal,
    JudgedOutput,
    LayerEffect,
    Stage,
    StageLoss,
)
from pipeline.runner.builds import Build
from pipeline.runner.job import Job
from pipeline.runner.shapes import shape_range
from pipeline.sessions import Settings
from pipeline.verdict.accuracy import judge_accuracy
from pipeline.verdict.advice import Performance, with_advice
from pipeline.verdict.diagnosis import compare_steps, rank_layers, with_cause
from pipeline.verdict.goals import badness, is_missed
from pipeline.verdict.lengths import judge_lengths
from pipeline.verdict.limits import judge_accuracy_limits
from pipeline_runtime.batching import MASK, Arrays, Batching
from pipeline_runtime.buckets import with_bucket_length
from pipeline_runtime.errors import summary

_MOST_LOOPED_SAMPLES = 32
_SPARE_BYTES = 1.5e9
_SAME_NOISE = (
    "The model draws random numbers. Every stage was given the same ones to be measured; the "
    "written model draws its own, as the original does."
)
_ONLY_WORST_CASE = (
    "The model's time depends on its input, and stand-in data does not show how often real inputs "
    "are easy. So every time and speed-up here is that of the worst case."
)


class Measurement:
    """Compares the final model with fp32 at once, and measures all else when asked."""

    def __init__(self, job: Job, build: Build, artifacts: list[Artifact]) -> None:
        self.job, self.build, self.artifacts = job, build, artifacts
        self.runner = runner_of(job.scorer.model)
        self.warnings: list[str] = [_SAME_NOISE] if job.scorer.model.is_random else []
        export, last = artifacts[0], artifacts[-1]
        self._settings = {a: build.stand_in(self._own_settings(a)) for a in artifacts}
        # First, so that accuracy and time are measured under the settings that are reported.
        self.execution = self._choose_execution()
        exact = job.on_gpu or Settings.suiting(threads=job.threads)
        self.reference = find_reference(job.inputs.model, export, job.scorer, exact, job.cache)
        self.outputs = self._outputs(last)
        self.comparison = job.scorer.compare(self.reference.outputs, self.outputs)
        if not self.comparison.reference:
            reason = self.comparison.scores[0].doubt or job.inputs.why_unmeasured
            require_called(job.hooks.metrics, reason)
        self._metrics = {last: self.comparison.final, export: self.comparison.reference}
        self._of_hooks: dict[Artifact, Metrics] = {}

    def _own_settings(self, artifact: Artifact) -> Settings:
        job, target = self.job, self.build.target
        settings = Settings.suiting(target.name, job.threads, artifact.precision)
        if target.replays:
            count = interface_of(artifact, job.cache).cuda_graphs
            settings = settings.model_copy(update={"cuda_graphs": count})
        is_half = target.convolution_options and "fp16" in artifact.precision
        if is_half and interface_of(artifact, job.cache).is_convolutional:
            settings = settings.with_options(target.convolution_options)
        if not job.context.runner.takes_one_call:
            settings = settings.with_options(target.stepping_options)
        if not target.is_gpu:
            return settings
        shapes = shape_range(job.inputs, job.batch_sizes, job.recipe.data.max_length)
        return settings.with_options(target.shape_options(*shapes))

    def _choose_execution(self) -> Execution:
        job, build, last = self.job, self.build, self.artifacts[-1]
        settings = self._own_settings(last)
        if build.is_present and settings.cuda_graphs:
            batch = job.inputs.evaluation.samples.batches_to_time(job.batch_sizes[0])[0]
            first = batch if self.runner.takes_one_call else None
            settings = self._settings[last] = with_working_replays(last.model_path, settings, first)
        trials: list[SettingsTrial] = []
        for item in (item for item in build.passes if not item.changes_model):
            if build.is_present:
                batches = job.inputs.evaluation.samples.batches_to_time(job.batch_sizes[0])
                is_free = job.recipe.threads is None
                settings, trials = item.tune_session(last, settings, batches, is_free)
                self._settings[last] = settings
            if not trials:
                self.warnings.append(
                    f"{item.name} had nothing to try for {build.target.name} here."
                )
        settings = settings.with_options(build.target.cache_options(last.folder.name))
        return Execution(settings=settings, measured_on=build.runs_on.name, trials=trials)

    def _outputs(self, artifact: Artifact) -> Store:
        return model_outputs(artifact, self.job.scorer, self._settings[artifact], self.job.cache)

    def judge(self) -> tuple[list[Goal], list[JudgedOutput]]:
        """Return the goals on accuracy, and each output with the worst of its own."""
        return self._judge(self.artifacts[-1], self.comparison, self.execution.settings)

    def _judge(
        self, last: Artifact, comparison: ModelComparison, own: Settings
    ) -> tuple[list[Goal], list[JudgedOutput]]:
        job, export, settings = self.job, self.artifacts[0], self.build.stand_in(own)
        goals, outputs = judge_accuracy(comparison, job.recipe.goals, job.inputs.basis)
        # Stand-in data can neither pass nor fail a model.
        places = job.inputs.is_real and self.runner.long_places(
            job.scorer, export, last, settings, job.cache
        )
        if not places:
            return goals, outputs
        (logits,) = outputs
        goal = judge_lengths(places, logits, job.recipe.goals)
        worst = max(logits.goal, goal, key=badness)
        return [*goals, goal], [logits.model_copy(update={"goal": worst})]

    def diagnose(self, passes: Sequence[Pass], accuracy: Sequence[Goal]) -> Diagnosis:
        job, reference = self.job, self.reference
        last = self.artifacts[-1]
        accuracy = [*accuracy, *self._limits(last, self.comparison)]
        has_loss = any(map(is_missed, accuracy)) and job.inputs.is_real
        is_thorough = {
            "auto": has_loss or reference.is_pytorch or self.artifacts[0].is_small,
            "always": True,
            "never": False,
        }[job.recipe.report.diagnose]
        diagnosis = Diagnosis(
            export_error=reference.export_error,
            steps=self._steps() if is_thorough else [],
            layers=self._layers(passes) if is_thorough and self.runner.takes_one_call else [],
            predicted_noise={k: v for a in self.artifacts for k, v in a.result.noise.items()},
        )
        if not has_loss:
            return diagnosis
        # Advice goes into the recipe, so it must not hold what one target added.
        own = passes if self.build.target.is_default else job.hooks.passes
        diagnosis = with_cause(diagnosis, own)
        outcome = self._outcome(last, self.comparison, accuracy)
        result = next((a.result for a in self.artifacts if a.name == diagnosis.cause), last.result)
        with self._warning_if_it_fails("No advice could be measured"):
            return with_advice(diagnosis, own, result, outcome, self._evaluate)
        return diagnosis

    def _evaluate(self, passes: Sequence[Pass]) -> Performance:
        """Build the model that a recipe with these passes would give this target, and judge it."""
        job = self.job
        say("Trying passes that should lose less", style="bold")
        final = apply_passes(suited_to(self.build.target, passes)[0], job.context)[-1]
        settings = self._own_settings(final)
        outputs = model_outputs(final, job.scorer, self.build.stand_in(settings), job.cache)
        comparison = job.scorer.compare(self.reference.outputs, outputs)
        goals = [*self._judge(final, comparison, settings)[0], *self._limits(final, comparison)]
        return self._outcome(final, comparison, goals)

    def _outcome(
        self, final: Artifact, comparison: ModelComparison, accuracy: Sequence[Goal]
    ) -> Performance:
        return Performance.of(comparison, accuracy, final.size_bytes, self.job.recipe.goals)

    def _limits(self, final: Artifact, comparison: ModelComparison) -> list[Goal]:
        """Judge the recipe's limits on accuracy."""
        limits = self.job.recipe.goals.limits
        if {limit.metric for limit in limits} & {h.name for h in self.job.hooks.model_metrics}:
            comparison = replace(
                comparison,
                reference=comparison.reference | self._model_metrics(self.artifacts[0]),
                final=comparison.final | self._model_metrics(final),
            )
        return judge_accuracy_limits(limits, comparison, self.job.scorer.task)

    def _steps(self) -> list[StageLoss]:
        scorer, reference = self.job.scorer, self.reference
        changed = self.artifacts if reference.is_pytorch else self.artifacts[1:]
        outputs = {artifact: self._outputs(artifact) for artifact in changed}
        earlier = {a: scorer.compare(reference.outputs, outputs[a]) for a in changed[:-1]}
        self._metrics |= {artifact: comparison.final for artifact, comparison in earlier.items()}
        return compare_steps(next(iter(earlier.values()), self.comparison), outputs, scorer)

    def _layers(self, passes: Sequence[Pass]) -> list[LayerEffect]:
        with self._warning_if_it_fails("The layers could not be ranked"):
            return rank_layers(self.artifacts, passes, self.job.context, self.job.scorer)
        return []

    @contextmanager
    def _warning_if_it_fails(self, opening: str) -> Iterator[None]:
        """Turn an error into a warning, for work that the model and its verdict do not need."""
        try:
            yield
        except OSError:
            raise  # a full disk is the whole run's trouble
        except Exception as error:
            self.warnings.append(f"{opening}: {summary(error)}")

    def stages(self) -> list[Stage]:
        """Return the stages, timing those whose accuracy has been measured."""
        job, latency = self.job, {}
        if self.build.is_present:
            timed = {artifact: self._settings[artifact] for artifact in self._to_time()}
            batches = [*map(self.batches_to_time, job.batch_sizes)]
            # A profile has an event for each node of each turn, and a loop may turn per sample.
            is_large = job.batch_sizes[0] > _MOST_LOOPED_SAMPLES
            looping = [a for a in timed if is_large and interface_of(a, job.cache).has_loops]
            latency = self.runner.time(timed, batches, job.recipe.latency, looping)
            if self.artifacts[-1].varies_in_work and not job.inputs.is_real:
                self.warnings.append(_ONLY_WORST_CASE)
                latency = {a: [*map(at_worst, timings)] for a, timings in latency.items()}
        for artifact in {self.artifacts[0], self.artifacts[-1]}:
            self._metrics[artifact] = self._metrics[artifact] | self._model_metrics(artifact)
        return [
            Stage(
                name=artifact.name,
                precision=artifact.precision,
                size_bytes=artifact.size_bytes,
                metrics=self._metrics.get(artifact, {}),
                latency=latency.get(artifact, []),
                details=artifact.result.model_dump(mode="json", exclude_unset=True),
                steps=list(artifact.result.steps()),
            )
            for artifact in self.artifacts
        ]

    def _to_time(self) -> list[Artifact]:
        """Return the stages to time. They are all in memory at once, as users would load them."""
        export, last = self.artifacts[0], self.artifacts[-1]
        if not export.is_large:
            return [artifact for artifact in self.artifacts if artifact in self._metrics]
        release_memory()
        need = export.size_bytes + last.size_bytes + _SPARE_BYTES
        if export is last or need <= memory_at_hand():
            return [*dict.fromkeys([export, last])]
        self.warnings.append(
            f"fp32 was not timed, so there is no speed-up: that takes {in_gb(need)} of memory."
        )
        return [last]

    @cached_property
    def batching(self) -> Batching:
        """Which samples ``predict`` may give the final model at once."""
        job, settings = self.job, self.build.stand_in(self.execution.settings)
        samples = job.inputs.evaluation.samples
        return self.runner.batching(self.artifacts[-1], samples, settings, job.cache)

    def batches_to_time(self, size: int) -> list[Arrays]:
        """Return real batches, padded as ``predict`` pads them for a CUDA graph."""
        samples, model = self.job.inputs.evaluation.samples, self.job.scorer.model
        batches = samples.batches_to_time(size, self.artifacts[-1].varies_in_work)
        has_buckets = self.execution.settings.cuda_graphs > 1 and MASK in model.names
        if not has_buckets or self.batching != "padded":
            return batches
        longest = max(shapes[MASK][-1] for shapes in samples.store.shapes())
        return [with_bucket_length(batch, model, longest) for batch in batches]

    def _model_metrics(self, artifact: Artifact) -> Metrics:
        """Return the metrics of hooks that run the model themselves, which have no interval."""
        if artifact not in self._of_hooks:
            arguments = artifact.model_path, self.build.runs_on.name
            hooks = self.job.hooks.model_metrics
            self._of_hooks[artifact] = {h.name: Estimate.exact(h(*arguments)) for h in hooks}
        return self._of_hooks[artifact]
