"""Measuring one provider's stages, and judging the last."""

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.core.errors import summary
from pipeline.data.store import Store
from pipeline.evaluate.machine import environment
from pipeline.evaluate.metrics import Comparison, Metrics
from pipeline.evaluate.outputs import model_outputs
from pipeline.evaluate.reference import Reference, find_reference
from pipeline.evaluate.settings import SettingsTrial
from pipeline.recipe.hooks import Hooks
from pipeline.recipe.schema import Recipe
from pipeline.report.differences import find_differences, outcomes
from pipeline.report.model import Diagnosis, Execution, Report, Stage, worst
from pipeline.report.usage import usage
from pipeline.runner import records
from pipeline.runner.builds import Build
from pipeline.runner.inputs import Inputs
from pipeline.runner.judging import judge_accuracy, unused_goals, why_unmeasured
from pipeline.runner.searching import Tuned
from pipeline.runner.timing import batch_sizes, time_stages
from pipeline.runtime.settings import Settings, default_threads
from pipeline.verdict.accuracy import judge_cost, result_warnings
from pipeline.verdict.diagnosis import compare_steps, rank_layers, with_cause
from pipeline.verdict.goals import is_missed, summarize
from pipeline.verdict.limits import judge_limits, with_model_metrics
from pipeline.verdict.providers import TIME_GOALS, provider_warnings, untimed_goals


class Measurement:
    def __init__(
        self,
        recipe: Recipe,
        hooks: Hooks,
        inputs: Inputs,
        cache: Cache,
        build: Build,
        tuned: Tuned,
        artifacts: list[Artifact],
    ) -> None:
        self._recipe, self._hooks, self._inputs, self._cache = recipe, hooks, inputs, cache
        self._build, self._tuned, self._artifacts = build, tuned, artifacts
        self._threads = recipe.threads or default_threads()
        self._scorer = inputs.scorer(hooks)
        self._warnings = [*inputs.warnings(), *tuned.warnings]
        self._settings = {a: build.settings(self._threads, a.precision) for a in artifacts}

    def report(self) -> tuple[Report, Comparison]:
        recipe, inputs, scorer, build = self._recipe, self._inputs, self._scorer, self._build
        export, last = self._artifacts[0], self._artifacts[-1]
        execution = self._choose_execution()
        reference = find_reference(inputs.model, export, scorer, self._threads, self._cache)
        final = self._outputs(last)
        comparison = scorer.compare(reference.outputs, final)
        goals = judge_accuracy(comparison, recipe.goals, inputs)
        has_loss = any(map(is_missed, goals)) and inputs.is_real
        is_thorough = {
            "auto": has_loss or reference.is_pytorch or export.is_small,
            "always": True,
            "never": False,
        }[recipe.report.diagnose]

        metrics = {last: comparison.final, export: comparison.reference}
        diagnosis = Diagnosis(export_error=reference.export_error)
        if is_thorough:
            diagnosis, between = self._diagnose(reference, comparison)
            metrics |= between
        noise = {name: x for a in self._artifacts for name, x in a.result.noise.items()}
        diagnosis = diagnosis.model_copy(update={"predicted_noise": noise})
        stages = with_model_metrics(
            self._stages(metrics), self._artifacts, self._hooks.model_metrics, build.runs_on.name
        )
        goals += judge_limits(recipe.goals.limits, comparison, stages, inputs)
        goals += judge_cost(stages[-1], recipe.goals)
        goals += untimed_goals(stages[-1], build.target.name, recipe.goals, TIME_GOALS)
        samples = records.named_samples(comparison, scorer, final, inputs)
        sides = outcomes(samples, samples.reference), outcomes(samples, samples.final)
        # Advice goes into the recipe, so it must not hold what one provider added.
        passes = self._tuned.passes if build.target.is_default else self._hooks.passes
        report = Report(
            verdict=worst(goal.verdict for goal in goals),
            summary=" ".join([*why_unmeasured(comparison, recipe, inputs), summarize(goals)]),
            warnings=[
                *self._warnings,
                *_export_warnings(reference),
                *unused_goals(comparison, recipe.goals),
                *(text for a in self._artifacts for text in a.result.warnings(a.name)),
                *result_warnings(stages[-1]),
                *provider_warnings(stages[-1], execution),
            ],
            model=inputs.model.name,
            task=inputs.signature.task,
            data=inputs.summary(),
            goals=goals,
            stages=stages,
            environment=environment(self._threads, build.runs_on.is_gpu),
            recipe=recipe.model_dump(mode="json", fallback=repr),
            files=[],
            diagnosis=with_cause(diagnosis, passes) if has_loss else diagnosis,
            differences=find_differences(
                list(zip(*sides, strict=True)), inputs.signature.task, recipe.report.gallery
            ),
            search=self._tuned.search,
            provenance=records.provenance(self._artifacts, inputs, self._hooks, self._cache),
            execution=execution,
            usage=usage(last, execution, inputs, recipe.threads is not None, self._cache),
            samples=samples,
        )
        return report, comparison

    def _choose_execution(self) -> Execution:
        """Comes first, so that accuracy and time are measured under the settings it reports."""
        build, last, recipe = self._build, self._artifacts[-1], self._recipe
        settings = Settings.suiting(build.target.name, self._threads, last.precision)
        trials: list[SettingsTrial] = []
        for item in (item for item in build.passes if not item.changes_model):
            if build.is_present:
                size = batch_sizes(recipe, self._inputs)[0]
                batches = self._inputs.evaluation.samples.batches_to_time(size)
                is_free = recipe.threads is None
                settings, trials = item.tune_session(last, settings, batches, is_free)
                self._settings[last] = settings
            if not trials:
                self._warnings.append(
                    f"{item.name} had nothing to try for {build.target.name} here."
                )
        return Execution(settings=settings, measured_on=build.runs_on.name, trials=trials)

    def _outputs(self, artifact: Artifact) -> Store:
        return model_outputs(artifact, self._scorer, self._settings[artifact], self._cache)

    def _diagnose(
        self, reference: Reference, last: Comparison
    ) -> tuple[Diagnosis, dict[Artifact, Metrics]]:
        """Also gives the metrics of the stages before the last."""
        artifacts, context = self._artifacts, self._inputs.context(self._cache)
        changed = artifacts if reference.is_pytorch else artifacts[1:]
        outputs = {artifact: self._outputs(artifact) for artifact in changed}
        earlier = {a: self._scorer.compare(reference.outputs, outputs[a]) for a in changed[:-1]}
        metrics = {artifact: comparison.final for artifact, comparison in earlier.items()}
        try:
            layers = rank_layers(artifacts, self._tuned.passes, context, self._scorer)
        except OSError:
            raise  # a full disk is the whole run's trouble
        except Exception as error:
            # The model and its verdict do not depend on the ranking.
            layers = []
            self._warnings.append(f"The layers could not be ranked: {summary(error)}")
        steps = compare_steps(next(iter(earlier.values()), last), outputs, self._scorer)
        return Diagnosis(export_error=reference.export_error, steps=steps, layers=layers), metrics

    def _stages(self, metrics: dict[Artifact, Metrics]) -> list[Stage]:
        timed = {artifact: s for artifact, s in self._settings.items() if artifact in metrics}
        latency = time_stages(timed, self._recipe, self._inputs) if self._build.is_present else {}
        return [
            Stage(
                name=artifact.name,
                precision=artifact.precision,
                size_bytes=artifact.size_bytes,
                metrics=metrics.get(artifact, {}),
                latency=latency.get(artifact, []),
                details=artifact.result.model_dump(mode="json", exclude_unset=True),
                steps=list(artifact.result.steps()),
            )
            for artifact in self._artifacts
        ]


def _export_warnings(reference: Reference) -> list[str]:
    text = (
        f"On real samples the export differs from PyTorch by {reference.export_error or 0:.2g} of "
        "the largest output, so the drop and agreement are measured from PyTorch itself."
    )
    return [text] if reference.is_pytorch else []
