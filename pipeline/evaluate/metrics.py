"""A task's metrics for two models on the same samples, and the drop between them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np

from pipeline.data.batches import Data
from pipeline.data.store import Store
from pipeline.evaluate.dense_hooks import dense_statistics
from pipeline.evaluate.fidelity import NoReferenceError, fidelity, whole_fidelity
from pipeline.evaluate.hooks import custom_statistic
from pipeline.evaluate.intervals import (
    Estimate,
    allow_for_unseen_flips,
    bootstrap,
    paired_drop,
    pooled_rate,
    rate,
)
from pipeline.evaluate.output_fidelity import OutputFidelity, output_fidelity
from pipeline.evaluate.stored_outputs import StoredOutput, has_rows, stored_form
from pipeline.hooks.hook import Hook
from pipeline.tasks import TASKS
from pipeline.tasks.base import Task
from pipeline.tasks.post_processing import post_processed
from pipeline.tasks.scores import Scores, Statistic
from pipeline_runtime.batching import MASK, Arrays, Batch, first
from pipeline_runtime.errors import PipelineError, noting
from pipeline_runtime.generation.text import Decode
from pipeline_runtime.signature import Signature

Metrics = dict[str, Estimate]

_VALUES_AT_ONCE, _BATCHES_AT_ONCE = 2**16, 255


@dataclass(frozen=True)
class ModelComparison:
    reference: Metrics
    final: Metrics
    drop: Estimate | None
    """The loss in the task's main metric, or ``None`` if that was not measured."""
    broken_samples: int
    """Samples whose final output is NaN or infinite where the reference's is not."""
    scores: tuple[Scores, Scores] = (Scores(), Scores())
    statistics: tuple[Mapping[str, Statistic], Mapping[str, Statistic]] = ({}, {})
    """The task's and the hooks', for the reference and the final model."""
    outputs: Sequence[OutputFidelity] = ()
    scored: Sequence[str] = ()
    """The outputs that the task's metrics are known to be made from."""
    picks_classes: bool = False
    """Whether the largest of the first output, or a hook's choice, is known to be an answer."""
    has_rows: bool = True
    """Whether the first output has an entry for each sample, of one shape in both models."""


@dataclass(frozen=True)
class Scorer:
    model: Signature
    data: Data
    uses_labels: bool = True
    post_process: Hook | None = None
    custom: Sequence[Hook] = ()
    decode: Decode | None = None
    """The function that turns generated tokens into their text."""

    @property
    def task(self) -> Task:
        return TASKS[self.model.task]

    @property
    def has_predictions(self) -> bool:
        return self.post_process is not None or self.task.can_read(self.model)

    def _picks_classes(self, outputs: Sequence[OutputFidelity]) -> bool:
        signs = (
            x.role == "class_scores" or x.is_distribution or "logit" in x.name for x in outputs[:1]
        )
        return self.task.role != "unknown" or self.post_process is not None or any(signs)

    def stored_outputs(self, reference: Store, final: Store) -> list[StoredOutput]:
        return [
            StoredOutput(s, (reference, final), self.data, self.model) for s in self.model.outputs
        ]

    def to_store(self, outputs: Arrays, batch: Batch) -> Arrays:
        return outputs if self.post_process else stored_form(self.task, outputs, batch)

    def compare(self, reference: Store, final: Store) -> ModelComparison:
        task, main = self.task, self.task.main_metric.name
        hook, scored = self.post_process, task.known_scored(self.model, bool(self.post_process))
        stored = self.stored_outputs(reference, final)
        is_regular = self._has_rows(reference, final)
        before = after = Scores()
        if self.has_predictions and (is_regular or hook):
            with hook.locating_errors() if hook else nullcontext():
                before, after = (
                    task.score(self.read(s, is_regular), self.model) for s in (reference, final)
                )
        near, broken = (
            self._fidelity(reference, final) if is_regular else whole_fidelity(stored[0].pairs())
        )
        said = [[case.prediction for case in side.cases] for side in (before, after)]
        images = task.matched(*said)
        outputs = output_fidelity(stored, dict.fromkeys(scored if images else (), images))
        known: dict[str, Any] = {
            "outputs": outputs,
            "scored": scored,
            "picks_classes": self._picks_classes(outputs),
            "has_rows": is_regular,
        }
        together = task.score_together(self.read(reference), self.read(final)) if is_regular else {}
        if before.predictions is not None and after.predictions is not None:
            real = before.predictions == before.predictions  # NaN marks padding
            near = {"agreement": rate((before.predictions == after.predictions)[real]), **near}
        elif "agreement" not in together and (counts := task.agreement(*said)) is not None:
            shared = pooled_rate(counts) if len(counts) else None
            near = {"agreement": shared, **near} if shared else near
        near = {n: estimate(x) for n, x in together.items() if n not in before.statistics} | near
        is_scored = main in before.statistics
        if not (self.uses_labels and (is_scored or (task.label_rule.dense and is_regular))):
            return ModelComparison({}, near, None, broken, (before, after), **known)
        drop = (
            measure_loss(before.statistics[main], after.statistics[main], task)
            if is_scored
            else None
        )
        statistics = (
            self._statistics(before, reference, True),
            self._statistics(after, final, False)
            | {name: x for name, x in together.items() if name in before.statistics},
        )
        # Any number in the place of a hook's NaN would meet some limit.
        for name in (metric.name for metric in self.custom if metric.name in statistics[1]):
            if [np.isnan(x[name].of(np.arange(x[name].n))) for x in statistics] == [False, True]:
                del statistics[1][name]
        old, new = ({name: estimate(m) for name, m in side.items()} for side in statistics)
        return ModelComparison(old, new | near, drop, broken, (before, after), statistics, **known)

    def _has_rows(self, reference: Store, final: Store) -> bool:
        expected, actual = (
            [next(iter(shapes.values())) for shapes in store.shapes()]
            for store in (reference, final)
        )
        declared = [axis for spec in self.model.outputs[:1] for axis in spec.shape[1:] or [None]]
        # A change in a fixed shape is a pass's fault, which is reported as one.
        is_fixed = all(isinstance(axis, int) for axis in declared)
        return all(map(has_rows, expected, reference.sizes)) and (is_fixed or expected == actual)

    def _fidelity(self, reference: Store, final: Store) -> tuple[Metrics, int]:
        is_distribution = self.has_predictions and self.task.gives_distribution
        pairs = zip(self._counted(reference), self._counted(final), strict=True)
        both = (Batch({"a": first(a.arrays), "b": first(b.arrays)}, a.labels) for a, b in pairs)
        try:
            return fidelity(
                ((x.arrays["a"], x.arrays["b"]) for x in _joined(both)),
                is_distribution,
                self.task.keeps_token_logits,
            )
        except NoReferenceError as error:
            raise PipelineError(f"{error} ({self.data.name_of(error.sample)})") from error

    def read(self, store: Store, has_rows: bool = True) -> Iterator[Batch]:
        """Return the outputs that count, after any post-process hook, with their labels."""
        return _joined(self._counted(store, has_rows))

    def _counted(self, store: Store, has_rows: bool = True) -> Iterator[Batch]:
        hook, labels, done = self.post_process, self.data.store.labels, 0
        # Of the inputs only a mask matters, and images are far larger than their outputs.
        masked = iter(self.data) if hook and MASK in self.model.names else None
        for stored in store:
            size, outputs = len(stored.labels), stored.arrays
            batch = next(masked) if masked else Batch({}, labels[done : done + size])
            if hook:
                with noting(partial(self.batch_name, done, size)):
                    outputs = post_processed(hook, outputs, batch, self.task)
                    outputs = self.task.reduced(outputs, batch)
            yield Batch(self.task.counted(outputs, has_rows), batch.labels)
            done += size

    def batch_name(self, start: int, size: int) -> str:
        return ("a batch that starts with " if size > 1 else "") + self.data.name_of(start)

    def _statistics(self, scores: Scores, store: Store, is_reference: bool) -> dict[str, Statistic]:
        statistics, rule = dict(scores.statistics), self.task.label_rule
        for index, hook in enumerate(self.custom):
            if hook.name in (*statistics, *(other.name for other in self.custom[:index])):
                raise PipelineError(f"metrics: {hook.name!r} is reported already")
            if hook.asks_for("scores") and not rule.is_class:
                raise hook.fault("it asks for scores, which only classifiers have")
        if rule.dense and self.custom:
            pairs = self.task.dense_pairs(self.read(store))
            return statistics | dense_statistics(self.custom, pairs, is_reference)
        for hook in self.custom:
            assert scores.labelled is not None
            outputs = self._labelled_outputs(store) if hook.asks_for("scores") else None
            statistics[hook.name] = custom_statistic(hook, *scores.labelled, outputs, is_reference)
        return statistics

    def _labelled_outputs(self, store: Store) -> np.ndarray:
        known = [label is not None for label in self.data.store.labels]
        return np.concatenate([first(batch.arrays) for batch in store])[known]


def _joined(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Join batches into larger ones, since single samples cost more in overhead than in work."""

    def layout(batch: Batch) -> list[tuple[int, ...]]:
        return [array.shape[1:] for array in batch.arrays.values()]

    for _, group in groupby(batches, layout):
        run = iter(group)
        for head in run:
            largest = max(array.size for array in head.arrays.values())
            more = min(_VALUES_AT_ONCE // (largest or 1), _BATCHES_AT_ONCE)
            some = [head, *islice(run, more)]
            arrays = {name: np.concatenate([b.arrays[name] for b in some]) for name in head.arrays}
            yield Batch(arrays, [label for batch in some for label in batch.labels])


def estimate(statistic: Statistic) -> Estimate:
    return (
        rate(statistic.table) if statistic.kind == "rate" else bootstrap(statistic.of, statistic.n)
    )


def measure_drop(before: Statistic, after: Statistic) -> Estimate:
    """Estimate the fall of a statistic. Both must hold the same cases, in the same order."""
    if before.kind == "rate":
        return paired_drop(before.table, after.table)
    if np.isnan(before.of(np.arange(before.n))):
        return Estimate(value=0, low=-1, high=1, n=before.n)
    drop = bootstrap(partial(before.fall_to, after), before.n)
    return drop if before.kind == "smooth" else allow_for_unseen_flips(drop)


def measure_loss(before: Statistic, after: Statistic, task: Task) -> Estimate:
    """Estimate the loss in the task's main metric."""
    if not task.main_metric.is_relative:
        return as_loss(measure_drop(before, after), task)
    return as_loss(bootstrap(lambda rows: 1 - after.of(rows) / before.of(rows), before.n), task)


def as_loss(fall: Estimate, task: Task) -> Estimate:
    """Sign a fall in the main metric so that more is worse."""
    return fall if task.main_metric.higher_is_better else -fall
