"""One or more numbers for each sample: a quantity, a probability or a reranker's score."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field, FiniteFloat

from pipeline.data.labels.matching import Labels
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.registry import Registry
from pipeline.tasks.any_input import AnyInputTask, outputs_and_labels
from pipeline.tasks.metrics import AUC, SPEARMAN, Metric
from pipeline.tasks.ranking import area_under_curve, label_error, spearman, too_few_of_a_class
from pipeline.tasks.scores import ONE_CLASS, Case, Scores, Statistic
from pipeline_runtime.batching import Arrays, Batch
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.columns import LABEL_COLUMNS
from pipeline_runtime.predictors.numbers import Regressor
from pipeline_runtime.signature import OutputKind, Signature

if TYPE_CHECKING:
    from pipeline.data.sources.splits import Split

_COLUMNS = (*LABEL_COLUMNS, "score", "similarity", "similarity_score", "relevance", "rating", "y")


def _read_labels(split: "Split", model: Signature, options: DataOptions) -> Labels:
    column = split.label_column(options.label_column, [c for c in _COLUMNS if c not in model.names])
    own = split.labels(column)
    cells = [own.names[v] if own.names and v not in (None, -1) else v for v in own.values]
    numbers = [_number(options.label_map.get(str(cell), cell)) for cell in cells]
    words = {cell for cell, x in zip(cells, numbers, strict=True) if isinstance(x, str)}
    if words and own.names and len(own.names) == 2:
        # Two classes, of which one output is trained to tell the second.
        numbers = [None if value == -1 else value for value in own.values]
    elif words and any(isinstance(number, float) for number in numbers):
        raise PipelineError(
            f"data: column {column!r} holds {listing(words, limit=3)} among numbers"
        )
    elif words or all(number == -1 for number in numbers):
        if words:
            advice = "Give each a number in data.label_map to use it."
            split.notes = [
                *split.notes,
                f"Column {column!r} holds {listing(sorted(words), limit=3)}. {advice}",
            ]
        return Labels([None] * len(numbers))
    return Labels(numbers, column=column)


def _number(cell: Any) -> Any:
    """Return a cell as a number or a list of them, or ``None`` if empty. A word stays a word."""
    if isinstance(cell, list):
        numbers = [math.nan if item is None else float(item) for item in cell]
        return None if any(map(math.isnan, numbers)) else numbers
    try:
        number = math.nan if cell in (None, "") else float(cell)
    except (TypeError, ValueError):
        return str(cell)
    return None if math.isnan(number) else number


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    numbers = label if isinstance(label, list) else [label]
    are_finite = all(isinstance(x, int | float) and math.isfinite(x) for x in numbers)
    return are_finite and len(numbers) == (model.class_count or len(numbers))


def _absolute_error(table: np.ndarray) -> float:
    return float(np.abs(np.subtract(*np.split(table, 2, axis=1))).mean())


@Registry.register_task("regression")
class Regression(Regressor, AnyInputTask):
    metrics = (
        SPEARMAN,
        Metric(name="mae", title="Mean absolute error", higher_is_better=False),
        AUC,
    )
    role = "values"
    label_rule = LabelRule("a number for each of the model's outputs", _is_label, _read_labels)
    hook_result = "a number, or a row of numbers", 2
    stored_types = (
        FiniteFloat,
        float | list[float],
        Annotated[list[FiniteFloat], Field(min_length=2)],
    )

    def fits_output(self, kind: OutputKind) -> bool:
        return kind == "number"

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        outputs, labels = outputs_and_labels(batches)
        outputs = np.nan_to_num(outputs, posinf=0, neginf=0)
        said = outputs[:, 0].tolist() if outputs.shape[1] == 1 else [None] * len(outputs)
        cases = [Case((index,), *pair) for index, pair in enumerate(zip(said, labels, strict=True))]
        if not (known := [index for index, label in enumerate(labels) if label is not None]):
            return Scores(cases=cases)
        predicted, truth = outputs[known], np.array([np.ravel(labels[i]) for i in known], float)
        if predicted.shape != truth.shape:
            raise PipelineError(
                f"data: a label has {truth.shape[1]} numbers, and an output {predicted.shape[1]}"
            )
        if not np.ptp(truth, axis=0).any():
            # A hook may mark missing labels with -1, as it would for a classifier.
            return Scores(cases=cases, doubt=None if (truth == -1).all() else ONE_CLASS)
        table = np.hstack([predicted, truth])
        statistics, doubt = {"spearman": self.main_statistic(table)}, None
        if not np.isin(truth, (0, 1)).all():
            statistics["mae"] = Statistic(_absolute_error, table, "smooth")
        elif truth.shape[1] == 1:
            statistics["auc"] = Statistic(area_under_curve, table, "smooth")
            doubt = too_few_of_a_class(truth)
        labelled = (predicted[:, 0], truth[:, 0]) if truth.shape[1] == 1 else (predicted, truth)
        return Scores(None, statistics, labelled, cases, doubt=doubt)

    def main_statistic(self, table: np.ndarray) -> Statistic:
        """Return the Spearman correlation of rows that hold a sample's outputs, then labels."""
        return Statistic(spearman, table, "smooth")

    def label_error(self, table: np.ndarray) -> Statistic:
        return label_error(table)
