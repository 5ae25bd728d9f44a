"""The probability of a click, from Criteo-format rows: a label, counts, then categories."""

from collections.abc import Iterable, Iterator
from typing import Any
from zlib import crc32

import numpy as np
from scipy.special import expit

from pipeline.core.batching import jagged_pairs
from pipeline.core.errors import PipelineError
from pipeline.core.signature import Signature
from pipeline.data.columns import LABEL_COLUMNS, find_column
from pipeline.data.store import Batch
from pipeline.tasks.task import PREDICTION, Case, Scores, Setting, Statistic, Task, first

_SUREST = 1e-7


def pre_process(rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
    model = setting.model
    tables = [spec for spec in model.inputs if spec.id_limits]
    if len(model.dense_inputs) != 1 or len(tables) != 1 or not jagged_pairs(model.names):
        raise PipelineError(
            "data.pre_process: name a hook. The default one needs a torchrec model with one dense "
            "and one jagged input."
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
            f"data: the model takes {count} counts and {len(ids.id_limits)} categories, but the "
            f"source has {len(columns)} columns besides the label"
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


def area_under_curve(scores: np.ndarray, clicked: np.ndarray) -> float:
    """The chance that a click outranks a non-click, with ties counted as half."""
    others = np.sort(scores[~clicked])
    if not len(others) or not clicked.any():
        return float("nan")
    below = sum(np.searchsorted(others, scores[clicked], side) for side in ("left", "right"))
    return float(np.mean(below) / (2 * len(others)))


def _auc(table: np.ndarray) -> Statistic:
    """Each row holds a score, and 1 for a click."""
    return Statistic(lambda rows: area_under_curve(rows[:, 0], rows[:, 1] == 1), table, "smooth")


def score(batches: Iterable[Batch], model: Signature) -> Scores:
    outputs = []
    labels: list[Any] = []
    for batch in batches:
        output = batch.arrays.get(PREDICTION, first(batch.arrays)).astype(np.float64)
        columns = output.reshape(len(output), -1)
        outputs.append(columns[:, 1] - columns[:, 0] if columns.shape[1] == 2 else columns[:, 0])
        labels.extend(batch.labels)
    known = np.array([label is not None for label in labels])
    clicked = np.array([label == 1 for label in labels])[known]
    if len(set(clicked)) < 2:
        return Scores()
    values = np.concatenate(outputs)[known]
    # DeepFM ends in a sigmoid, and DLRM does not.
    chances = values if ((values >= 0) & (values <= 1)).all() else expit(values)
    losses = -np.log(np.where(clicked, chances, 1 - chances).clip(_SUREST))
    measures = {
        "auc": _auc(np.stack([values, clicked], axis=1)),
        "log_loss": Statistic(np.mean, losses, "smooth"),
    }
    rows = zip(np.flatnonzero(known).tolist(), chances.tolist(), clicked.tolist(), strict=True)
    cases = [Case((index,), chance, int(click)) for index, chance, click in rows]
    return Scores(None, measures, (chances, clicked.astype(int)), cases)


TASK = Task("auc", pre_process, score, main_statistic=_auc)
