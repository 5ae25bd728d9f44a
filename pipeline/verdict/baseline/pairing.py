"""Lining up the samples that two runs share."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from pipeline.evaluate.intervals import Estimate, mean, pooled_rate, rate
from pipeline.evaluate.metrics import measure_loss
from pipeline.evaluate.samples import Results
from pipeline.report.differences import Pairs, outcomes
from pipeline.report.model import DataSummary, Report
from pipeline.tasks import TASKS
from pipeline.tasks.base import Task
from pipeline.tasks.guessing import was_mistaken
from pipeline.tasks.scores import as_table
from pipeline.verdict.baseline.forms import in_one_form
from pipeline_runtime.errors import PipelineError

Keys = Sequence[str | None]


@dataclass(frozen=True)
class Pairing:
    old: Report
    new: Report
    indices: list[tuple[int, int]]
    """Each shared sample's place in both runs. It is empty if a report holds no single results."""
    finals: Pairs
    references: Pairs

    @property
    def task(self) -> Task:
        return TASKS[self.new.task]

    @property
    def has_same_model(self) -> bool:
        old, new = self.old.provenance, self.new.provenance
        return old.model == new.model if old and new else self.old.stages == self.new.stages

    @property
    def is_identical(self) -> bool:
        """Tell whether the model, inputs and results are the same, so no sample could differ."""
        hooks = self.changed_hooks
        is_processed_alike = not any(name.startswith("post_process") for name in hooks)
        if self.old.samples and len(self.indices) < len(set(self.old.samples.keys)):
            # The samples that a changed hook left alone say nothing about the others.
            is_processed_alike &= not any(name.startswith("pre_process") for name in hooks)
        return self.has_same_model and is_processed_alike and self.has_same_results

    @property
    def has_same_results(self) -> bool:
        """Tell whether the results are equal.

        An older release may have kept no label or prediction.
        """
        fields = attrgetter("key", "label", "prediction", "evidence")
        pairs = (pair for a, b in self.finals for pair in zip(fields(a), fields(b), strict=True))
        return all(old == new or None in (old, new) for old, new in pairs)

    @property
    def sizes(self) -> list[int]:
        """Return how many different samples each run has, the smaller first."""
        return sorted(len(set(run.samples.keys)) for run in (self.old, self.new) if run.samples)

    @property
    def changed_hooks(self) -> list[str]:
        old, new = self.old.provenance, self.new.provenance
        return changed_keys(old.hooks, new.hooks) if old and new else []

    @property
    def relabelled(self) -> int:
        return sum(a.label != b.label and None not in (a.label, b.label) for a, b in self.finals)

    @property
    def preprocessed_differently(self) -> int:
        return sum(a.key != b.key for a, b in self.finals)

    def tables(self, pairs: Pairs) -> list[np.ndarray]:
        """Return each run's table of the main metric, or no tables if there are no labels."""
        rows = [(a.evidence, b.evidence) for a, b in pairs if a.evidence and b.evidence]
        return [as_table(side) for side in zip(*rows, strict=True)]

    def drop(self, pairs: Pairs) -> Estimate | None:
        tables = self.tables(pairs)
        if not tables:
            return None
        before, after = map(self.task.main_statistic, tables)
        return measure_loss(before, after, self.task)

    def agreement(self, pairs: Pairs) -> Estimate | None:
        if any(isinstance(side.prediction, float | None) for pair in pairs for side in pair):
            return None
        said = [[pair[side].prediction for pair in pairs] for side in (0, 1)]
        if pairs and (counts := self.task.agreement(*said)) is not None:
            return pooled_rate(counts)
        hits = self.task.same_answers(*said)
        return rate(np.array(hits)) if hits else None

    def cosine(self) -> Estimate | None:
        old, new = self.old.samples, self.new.samples
        if not (old and new and old.sketches and new.sketches):
            return None
        # A sketch's signs are drawn from its sample's key.
        differences = [
            np.subtract(old.sketches[a], new.sketches[b])
            for a, b in self.indices
            if (old.sources[a] or old.keys[a]) == (new.sources[b] or new.keys[b])
        ]
        return mean(1 - np.square(differences).sum(axis=1) / 2) if differences else None

    def warnings(self) -> Iterator[str]:
        old, new = self.old.samples, self.new.samples
        if not (old and new):
            yield (
                "A report holds no results for single samples, so the runs are not paired and the "
                "interval is wide. Run the baseline again to pair them."
            )
        elif len(self.indices) < self.sizes[-1]:
            yield (
                f"Compared on the {len(self.indices)} samples that the runs share, of "
                f"{len(old.keys)} in the old one and {len(new.keys)} in the new one."
            )


def changed_keys(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [key for key in old | new if old.get(key) != new.get(key)]


def pair_runs(old: Report, new: Report) -> Pairing:
    check_task(old, new.task)
    before, after = old.samples, new.samples
    if not (before and after):
        check_selection(old, new.data)
        return Pairing(old, new, [], [], [])
    # An older release kept copies of a sample.
    shared = reversed(shared_samples(old, after.keys, after.sources))
    indices = [*{after.keys[b]: (a, b) for a, b in shared}.values()]
    indices.sort(key=lambda pair: pair[1])
    if old.task != new.task:
        blank = Results(predictions=[None] * len(before.keys), evidence=[None] * len(before.keys))
        before = before.model_copy(
            update={"labels": blank.predictions, "reference": blank, "final": blank}
        )
    before, after = in_one_form(before, after, TASKS[new.task])
    finals, references = (
        [(first[a], second[b]) for a, b in indices]
        for first, second in (
            (outcomes(before, before.final), outcomes(after, after.final)),
            (outcomes(before, before.reference), outcomes(after, after.reference)),
        )
    )
    return Pairing(old, new, indices, finals, references)


def check_selection(old: Report, new: DataSummary) -> None:
    """Refuse runs on different splits or numbers of samples, where samples cannot be paired."""
    was, now = ((x.evaluation.split, x.evaluation.n + x.repeats) for x in (old.data, new))
    if was != now:
        raise PipelineError(
            "cannot compare: the runs were evaluated on different samples, and one report "
            "holds no results for single samples. Run the baseline again."
        )


def check_task(old: Report, task: str) -> None:
    if old.task != task and not was_mistaken(old.task, task):
        raise PipelineError(
            f"cannot compare: the old run's task is {old.task}, the new one's {task}"
        )
    if task not in TASKS:
        raise PipelineError(
            f"cannot compare: the task {task!r} comes from a script. Use run --baseline."
        )


def shared_samples(old: Report, keys: Keys, sources: Keys) -> list[tuple[int, int]]:
    """Pair the runs' samples by the model's inputs, and then by the rows that they came from."""
    assert old.samples is not None
    partners: dict[int, int] = {}
    for before, after in ((old.samples.keys, keys), (old.samples.sources, sources)):
        taken = set(partners.values())
        free: dict[str, deque[int]] = defaultdict(deque)
        for index, key in enumerate(before):
            if key and index not in taken:
                free[key].append(index)
        for index, key in enumerate(after):
            if key and index not in partners and free[key]:
                partners[index] = free[key].popleft()
    if not partners:
        traced = any(old.samples.sources) and any(sources)
        raise PipelineError(
            f"cannot compare: none of the {len(keys)} evaluation samples is among the "
            f"{len(old.samples.keys)} of the old run, which came from {old.data.source}. Use the "
            "same source, split and seed"
            + ("." if traced else ", and a pre-process hook that yields each sample as it goes.")
        )
    return [(before, after) for after, before in sorted(partners.items())]
