"""The probability of a click, from Criteo-format rows: a label, counts, then categories."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from zlib import crc32

import numpy as np
from pydantic import FiniteFloat

from pipeline.core.batching import jagged_pairs
from pipeline.core.errors import PipelineError
from pipeline.core.signature import Signature, TensorSpec
from pipeline.data.columns import LABEL_COLUMNS, find_column
from pipeline.data.store import Batch
from pipeline.hooks.registry import Registry
from pipeline.tasks.base import Setting, Task
from pipeline.tasks.metrics import AUC, Metric
from pipeline.tasks.ranking import area_under_curve, as_chances, label_error, too_few_of_a_class
from pipeline.tasks.results import Answer, as_distribution, each_chance
from pipeline.tasks.scores import (
    ONE_CLASS,
    PREDICTION,
    Case,
    Scores,
    Statistic,
    evidence_row,
    first,
)

_SUREST = 1e-7


@Registry.register_task("click-prediction")
class ClickPrediction(Task):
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

    def pre_process(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        model = setting.model
        tables = [spec for spec in model.inputs if spec.id_limits]
        if len(model.dense_inputs) != 1 or len(tables) != 1 or not jagged_pairs(model.names):
            raise PipelineError(
                "data.pre_process: name a hook. The default one needs a torchrec model with one "
                "dense and one jagged input."
            )
        dense, ids = model.dense_inputs[0], tables[0]
        named = setting.options.label_column
        # ``label`` has been added beside the source's own label column.
        own = [name for name in rows[0] if name != "label"]
        label = find_column(own, [named] if named else LABEL_COLUMNS)
        count = int(dense.shape[1])
        is_a_feature = not named and len(own) == count + len(ids.id_limits)
        columns = [name for name in own if is_a_feature or name != label]
        if len(columns) != count + len(ids.id_limits):
            raise PipelineError(
                f"data: the model takes {count} counts and {len(ids.id_limits)} categories, but "
                f"the source has {len(columns)} columns besides the label"
            )
        for row in rows:
            cells = [row[name] for name in columns]
            present = [cell not in (None, "") for cell in cells[count:]]
            categories = zip(cells[count:], ids.id_limits, present, strict=True)
            inputs = {
                dense.name: np.log1p([max(float(cell or 0), 0) for cell in cells[:count]]),
                ids.name: [
                    crc32(str(cell).encode()) % size for cell, size, there in categories if there
                ],
                jagged_pairs(model.names)[ids.name]: present,
            }
            yield inputs, row["label"]

    def result(self, answer: Answer) -> float:
        scores = answer.outputs[0].get(PREDICTION, answer.main).astype(np.float64).ravel()
        if len(scores) == 2:
            return float(as_distribution(scores)[1])
        is_hooked = PREDICTION in answer.outputs[0]
        return float((as_chances(scores) if is_hooked else each_chance(answer).ravel())[0])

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
        """Each row holds a score, and 1 for a click."""
        return Statistic(area_under_curve, table, "smooth")
