"""The probability of a click, from Criteo-format rows: a label, counts, then categories."""

from collections.abc import Iterator
from typing import Any
from zlib import crc32

import numpy as np

from pipeline_runtime.batching import PREDICTION, jagged_pairs
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import LABEL_COLUMNS, find_column
from pipeline_runtime.predictors.base import Predictor
from pipeline_runtime.predictors.chances import as_chances, as_distribution
from pipeline_runtime.predictors.results import Answer, each_chance


class ClickPredictor(Predictor):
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
