"""Building and measuring candidates, within the time limit."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from pipeline.cluster import current_workers
from pipeline.core.artifact import Artifact
from pipeline.core.memory import release_memory
from pipeline.core.progress import say, step
from pipeline.data.batches import SHARD_SAMPLES
from pipeline.data.store import Store
from pipeline.evaluate.intervals import Estimate
from pipeline.evaluate.latency import Latency
from pipeline.evaluate.metrics import ModelComparison, Scorer
from pipeline.evaluate.runners import model_outputs
from pipeline.passes.base import Context, Pass, Quantizer, find_quantizer, to_train
from pipeline.passes.chain import apply_passes
from pipeline.passes.remote import start_passes
from pipeline.recipe.goals import COSTS, Goals
from pipeline.report.model import Goal, Stage
from pipeline.sessions import Settings
from pipeline.tune.budget import MOST_DROP_PER_KL, Risk, assess, drop_from_kl, drop_per_kl
from pipeline.tune.spliced import with_spliced_texts
from pipeline.verdict.diagnosis import as_step
from pipeline.verdict.goals import is_missed
from pipeline.verdict.limits import judge_accuracy_limits, judge_limits
from pipeline_runtime.batching import first

# The rest is for timing the candidates.
_BUILDING_SHARE = 0.93
_HOPELESS = 1.25
_MOST_AHEAD = 8


class OutOfTime(Exception):
    """The next step would not end within the limit."""


@dataclass(frozen=True)
class Bench:
    """What candidates are built with, and the samples that they are judged on."""

    context: Context
    scorer: Scorer
    is_unseen: bool
    """Whether the samples are from the evaluation's split, which the model was not trained on."""


Benches = Callable[[int], Bench | None]
"""Gives the bench for passes that train on this many samples, unless there are too few."""


@dataclass(frozen=True)
class Trial:
    name: str
    passes: Sequence[Pass]
    artifacts: list[Artifact]
    risk: Risk
    kl: float | None
    output_error: float
    n: int
    is_dropped: bool
    fits: bool
    """Whether it is within the goals on size and, once it is timed, on time."""

    @property
    def quantizer(self) -> tuple[int, Quantizer]:
        found = find_quantizer(self.passes)
        assert found
        return found

    @property
    def is_accurate(self) -> bool:
        return self.risk.budget_fraction <= 1

    @property
    def meets(self) -> bool:
        return self.is_accurate and self.fits


class Trials:
    """Builds and measures candidates. Every step is cached, so a repeated tuning is quick."""

    def __init__(self, benches: Benches, goals: Goals, threads: int, minutes: float) -> None:
        self._benches, self._goals, self.done = benches, goals, list[Trial]()
        plain = self.bench(0)
        assert plain
        self.context, self.scorer = plain.context, plain.scorer
        self.unjudged: set[str] = set()
        """The limits on metrics that the search does not measure."""
        self._settings = Settings.suiting(threads=threads)
        self._deadline, self._longest = time.monotonic() + _BUILDING_SHARE * 60 * minutes, 0.0

    def bench(self, size: int) -> Bench | None:
        """Return the bench for passes that train on this many samples, if there is one."""
        if not (bench := self._benches(size)):
            return None
        limited = {limit.metric for limit in self._goals.limits}
        hooks = [hook for hook in bench.scorer.custom if hook.name in limited]
        return replace(bench, scorer=replace(bench.scorer, custom=hooks))

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def require_time(self, more_seconds: float = 0) -> None:
        """Raise ``OutOfTime`` unless a candidate fits that takes this much longer than usual."""
        if self.seconds_left < self._longest + more_seconds:
            raise OutOfTime

    def build_ahead(self, likely: Iterable[Sequence[Pass]]) -> None:
        """On a cluster, build as many of the next candidates as it has workers, all at once."""
        if workers := current_workers():
            self.require_time()
            chosen = list(islice(likely, min(workers.count, _MOST_AHEAD)))
            with step(f"Building {len(chosen)} candidates on the cluster"):
                for finish in [start_passes(workers, passes, self.context) for passes in chosen]:
                    finish()

    def attempt(self, name: str, passes: Sequence[Pass], is_required: bool = False) -> Trial:
        if known := next((trial for trial in self.done if trial.passes == passes), None):
            return known
        if not is_required:
            self.require_time()
        say(f"Trying {name}", style="bold")
        started = time.monotonic()
        bench = self.bench(to_train(passes))
        assert bench
        artifacts, data = apply_passes(passes, bench.context), bench.scorer.data
        margin, unseen_margin = (
            max(item.tuning_margins[is_unseen] for item in passes)
            for is_unseen in (bench.is_unseen, True)
        )
        for scorer in (replace(bench.scorer, data=data.head(SHARD_SAMPLES)), bench.scorer):
            found = [self._measure(artifacts, scorer, margin)]
            if not bench.is_unseen and (spliced := with_spliced_texts(scorer, self.context.cache)):
                found.append(self._measure(artifacts, spliced, unseen_margin, labels_hold=False))
            risk, comparison = max(found, key=lambda pair: pair[0].budget_fraction)
            if risk.least_fraction > _HOPELESS:
                break
        release_memory()
        # The first candidate also pays for the export and for fp32's outputs.
        # Training is fitted to the time that is left.
        if self.done and not any(item.trains_weights for item in passes):
            self._longest = max(self._longest, time.monotonic() - started)
        n, kl, limit = scorer.data.sample_count, comparison.final.get("kl"), self._goals.max_size_mb
        fits = limit is None or artifacts[-1].size_bytes <= limit * 1e6
        is_dropped = n < data.sample_count
        distances = kl.value if kl else None, as_step(name, comparison).output_error
        trial = Trial(name, passes, artifacts, risk, *distances, n, is_dropped, fits)
        say(f"{risk.title}: {risk.loss * 100:z.2f} of {risk.budget * 100:g}", style="bold")
        self.done.append(trial)
        return trial

    def _measure(
        self, artifacts: list[Artifact], scorer: Scorer, margin: float, labels_hold: bool = True
    ) -> tuple[Risk, ModelComparison]:
        ends = (artifacts[0], artifacts[-1])
        outputs = [model_outputs(x, scorer, self._settings, self.context.cache) for x in ends]
        comparison = scorer.compare(*outputs)
        if comparison.drop and not labels_hold:
            comparison = replace(comparison, drop=Estimate.exact(0))
        factor = _factor(scorer, outputs[0]) if "kl" in comparison.final else MOST_DROP_PER_KL
        limits = self._limits(scorer, outputs[0], comparison) if labels_hold else []
        is_trained = self.context.model.trained
        drop = self._predicted_drop(artifacts, scorer, outputs[0], factor)
        risk = assess(comparison, self._goals, scorer.model, is_trained, factor, limits, drop)
        return risk.times(margin), comparison

    def is_within_cost_limits(self, trial: Trial, fp32: Latency, own: Latency) -> bool:
        ends = (trial.artifacts[0], fp32), (trial.artifacts[-1], own)
        stages = [
            Stage(name=x.name, precision=x.precision, size_bytes=x.size_bytes, latency=[timing])
            for x, timing in ends
        ]
        limits = [limit for limit in self._goals.limits if limit.metric in COSTS]
        goals = judge_limits(limits, ModelComparison({}, {}, None, 0), stages, self.scorer.task)
        return not any(map(is_missed, goals))

    def _limits(self, scorer: Scorer, fp32: Store, own: ModelComparison) -> list[tuple[Goal, Goal]]:
        """Judge each limit on accuracy, both for an unchanged model and for the candidate."""
        if not (goals := judge_accuracy_limits(self._goals.limits, own, scorer.task)):
            return []
        self.unjudged |= {goal.name for goal in goals if not goal.measured}
        exact = judge_accuracy_limits(self._goals.limits, scorer.compare(fp32, fp32), scorer.task)
        return list(zip(exact, goals, strict=True))

    def _predicted_drop(
        self, artifacts: list[Artifact], scorer: Scorer, fp32: Store, factor: float
    ) -> float | None:
        """Predict the drop of a model whose last pass moves scores far more than answers.

        Its KL would overstate that, so KL speaks only for the model before it.
        """
        if (own := artifacts[-1].result.expected_drop) is None:
            return None
        before = model_outputs(artifacts[-2], scorer, self._settings, self.context.cache)
        kl = scorer.compare(fp32, before).final.get("kl")
        return own + drop_from_kl(kl.value if kl else 0, factor)


def _factor(scorer: Scorer, fp32: Store) -> float:
    if scorer.task.keeps_token_logits:
        return MOST_DROP_PER_KL
    rows = (first(batch.arrays) for batch in scorer.read(fp32))
    scores = np.concatenate([x.reshape(-1, x.shape[-1]) for x in rows], dtype=np.float64)
    return drop_per_kl(scores[np.isfinite(scores).all(axis=1)])
