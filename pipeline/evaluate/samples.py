"""A run's result on every sample, in the form that ``report.json`` keeps for later pairing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, model_validator

from pipeline.core.fingerprint import digest
from pipeline.data.batches import Data
from pipeline.data.store import Store, arrays_digest
from pipeline.evaluate.metrics import ModelComparison, Scorer
from pipeline.evaluate.output_fidelity import OutputFidelity, views_for
from pipeline.evaluate.stored_outputs import StoredOutput
from pipeline.tasks.scores import Case, Scores
from pipeline_runtime.batching import batch_size, first, sample_at, unpadded

KEY_LENGTH = 12
_SKETCH_WIDTH = 8


class Results(BaseModel, frozen=True):
    predictions: list[Any]
    evidence: list[list[int | float] | None]
    """Each sample's row in the main metric's table; ``None`` where it has no label."""


class OutputSketch(BaseModel, frozen=True):
    role: str
    rows: list[list[int | float]]
    """For each sample, the final model's output in the form that its role is judged in."""
    is_folded: bool
    """Whether it had too many numbers, which were summed with fixed, random signs."""

    @property
    def form(self) -> tuple[str, bool, int]:
        return self.role, self.is_folded, len(self.rows[0])


class StoredSamples(BaseModel, frozen=True):
    """A run's results as columns, with one item for each sample."""

    keys: list[str]
    """Digests of the model's inputs."""
    sources: list[str | None]
    """Digests of the rows before preprocessing, where the hook let them be traced."""
    labels: list[Any]
    reference: Results
    final: Results
    sketches: list[list[float]] | None = None
    """Without labels: the direction of the final model's output, folded into a few numbers."""
    class_names: dict[int, str] = {}
    outputs: dict[str, OutputSketch] = {}
    """The sketches of the outputs that no label judges."""
    is_concealed: bool = False
    """Whether check digits stand in for the labels and predictions that are a sample's words."""
    has_hidden_detections: bool = False
    """Whether detections go down to just under ``predict``'s threshold, and not to one half."""

    @model_validator(mode="after")
    def _columns_are_whole(self) -> Self:
        columns = [self.sources, self.labels, self.sketches or self.keys]
        columns += [sketch.rows for sketch in self.outputs.values()]
        columns += [*vars(self.reference).values(), *vars(self.final).values()]
        if any(len(column) != len(self.keys) for column in columns):
            raise ValueError("the columns differ in length")
        return self


def sample_digests(data: Data) -> list[str]:
    if len(data.store) == data.sample_count:
        return data.store.digests
    return [arrays_digest(sample) for sample in single_samples(data)]


def single_samples(data: Data) -> Iterator[dict[str, np.ndarray]]:
    """Yield the samples as they were before a dataloader hook batched and padded them."""
    for batch in data.store:
        for index in range(batch_size(batch.arrays)):
            yield unpadded(sample_at(batch.arrays, index))


def case_key(digests: Sequence[str]) -> str:
    return digest(digests)[:KEY_LENGTH]


def cases_of(scores: Scores, data: Data) -> Sequence[Case]:
    return scores.cases or [Case((index,)) for index in range(data.sample_count)]


def record_samples(
    comparison: ModelComparison, scorer: Scorer, final: Store, sources: Mapping[str, str]
) -> StoredSamples:
    """Record both models' results on every sample.

    ``sources`` has the digest of each sample's row under the sample's own.
    """
    digests, cases = sample_digests(scorer.data), cases_of(comparison.scores[0], scorer.data)
    keys = [case_key([digests[index] for index in case.samples]) for case in cases]
    rows = [sources.get(digests[case.samples[0]]) for case in cases]
    reference, last = (_results(s, scorer, comparison.drop is not None) for s in comparison.scores)
    sketches = None
    if comparison.drop is None and comparison.has_rows:
        firsts = (output for batch in scorer.read(final) for output in first(batch.arrays))
        seeds = {c.samples[0]: row or key for c, row, key in zip(cases, rows, keys, strict=True)}
        found = {i: _sketch(output, seeds[i]) for i, output in enumerate(firsts) if i in seeds}
        sketches = [found[case.samples[0]] for case in cases]
    labels = [case.label if comparison.drop else None for case in cases]
    scored = comparison.scored if comparison.drop else ()
    outputs = {
        judged.name: sketch
        for judged, stored in zip(
            comparison.outputs, scorer.stored_outputs(final, final), strict=True
        )
        if judged.name not in scored
        and (sketch := _output_sketch(stored, judged, cases, scorer.data))
    }
    return StoredSamples(
        outputs=outputs,
        keys=keys,
        sources=rows,
        labels=labels,
        reference=reference,
        final=last,
        sketches=sketches,
        has_hidden_detections=scorer.task.fits_output("detections"),
    )


def _results(scores: Scores, scorer: Scorer, is_measured: bool) -> Results:
    cases = cases_of(scores, scorer.data)
    table = scores.statistics[scorer.task.main_metric.name].table if is_measured else ()
    rows = ([*map(_short, np.asarray(row, np.float64).tolist())] for row in table)
    return Results(
        predictions=[
            _short(c.prediction) if isinstance(c.prediction, float) else c.prediction for c in cases
        ],
        evidence=[None if case.label is None else next(rows, None) for case in cases],
    )


def _short(number: float) -> int | float:
    """Shorten a number to the digits that float32 has, and make it finite for JSON."""
    single = np.float32(number)
    number = float(str(single if math.isfinite(single) else np.nan_to_num(single)))
    return int(number) if number in (0, 1) else number


def _sketch(output: np.ndarray, seed: str) -> list[float]:
    """Fold an output's direction into a few numbers.

    Sums with random signs keep squared distances on average, and so cosines.
    """
    values = np.nan_to_num(output.ravel().astype(np.float64), posinf=0, neginf=0)
    values /= max(float(np.linalg.norm(values)), 1e-300)
    return _folded(values, int(seed[:8], 16)).round(4).tolist()


def _folded(values: np.ndarray, seed: int) -> np.ndarray:
    # The legacy generator's stream is frozen, so later releases draw the same signs.
    signs = np.where(np.random.RandomState(seed).rand(len(values)) < 0.5, -1, 1)
    return np.bincount(np.arange(len(values)) % _SKETCH_WIDTH, values * signs, _SKETCH_WIDTH)


def _output_sketch(
    stored: StoredOutput, judged: OutputFidelity, cases: Sequence[Case], data: Data
) -> OutputSketch | None:
    if judged.unjudged or judged.detections:
        return None
    rows, sizes = [], set()
    for batch in stored.batches():
        viewed = views_for(judged.role, batch.actual.shape[-1])[0].transform(batch.actual)
        for values in (x[real].ravel() for x, real in zip(viewed, batch.real, strict=True)):
            sizes.add(len(values))
            padded = np.pad(values, (0, max(_SKETCH_WIDTH - len(values), 0)))
            rows.append(_folded(values, 0) if len(values) > _SKETCH_WIDTH else padded)
    if len(rows) != data.sample_count:
        return None
    short = [[*map(_short, rows[case.samples[0]][: max(sizes)])] for case in cases]
    return OutputSketch(role=judged.role, rows=short, is_folded=max(sizes) > _SKETCH_WIDTH)
