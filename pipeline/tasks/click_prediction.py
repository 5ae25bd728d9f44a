"""The probability of a click, scored by how it ranks the clicks among the other rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from pydantic import FiniteFloat

from pipeline.hooks.registry import Registry
from pipeline.tasks.base import Task
from pipeline.tasks.metrics import AUC, Metric
from pipeline.tasks.ranking import area_under_curve, label_error, too_few_of_a_class
from pipeline.tasks.scores import ONE_CLASS, Case, Scores, Statistic, evidence_row
from pipeline_runtime.batching import PREDICTION, Batch, first, jagged_pairs
from pipeline_runtime.predictors.chances import as_chances
from pipeline_runtime.predictors.clicks import ClickPredictor
from pipeline_runtime.signature import Signature, TensorSpec

_SUREST = 1e-7


@Registry.register_task("click-prediction")
class ClickPrediction(ClickPredictor, Task):
    metrics = (
        AUC,
        Metric(name="log_loss", title="Log loss", style=".4f", higher_is_better=False),
    )
    role = "label_scores"
    predicts_class = False
    predicts_score = True
    stored_types = FiniteFloat, float, evidence_row(2)

    def fits_graph(self, inputs: Sequence[TensorSpec], width: int | None) -> bool:
        names = [spec.name for spec in inputs]
        return width == 1 and bool(jagged_pairs(names)) and "input_ids" not in names

    def complete(self, model: Signature) -> Signature:
        return model.model_copy(update={"class_count": 2})

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        outputs = []
        labels: list[Any] = []
        for batch in batches:
            output = batch.arrays.get(PREDICTION, first(batch.arrays)).astype(np.float64)
            columns = output.reshape(len(output), -1)
            outputs.append(
                columns[:, 1] - columns[:, 0] if columns.shape[1] == 2 else columns[:, 0]
            )
            labels.extend(batch.labels)
        known = np.array([label is not None for label in labels])
        clicked = np.array([label == 1 for label in labels])[known]
        if len(set(clicked)) < 2:
            return Scores(doubt=ONE_CLASS if len(clicked) else None)
        values = np.concatenate(outputs)[known]
        chances = as_chances(values).clip(0, 1)
        losses = -np.log(np.where(clicked, chances, 1 - chances).clip(_SUREST))
        statistics = {
            "auc": self.main_statistic(np.stack([values, clicked], axis=1)),
            "log_loss": Statistic(np.mean, losses, "smooth"),
        }
        rows = zip(np.flatnonzero(known).tolist(), chances.tolist(), clicked.tolist(), strict=True)
        cases = [Case((index,), chance, int(click)) for index, chance, click in rows]
        return Scores(
            None,
            statistics,
            (chances, clicked.astype(int)),
            cases,
            chance=0.5,
            doubt=too_few_of_a_class(clicked),
        )

    def label_error(self, table: np.ndarray) -> Statistic:
        return label_error(table)

    def main_statistic(self, table: np.ndarray) -> Statistic:
        """Return the AUC of rows that each hold a score, and 1 for a click."""
        return Statistic(area_under_curve, table, "smooth")
