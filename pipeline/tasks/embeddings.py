"""A vector for each text, scored by how its cosines rank pairs of known similarity.

Each text is a sample. Both texts of a pair have the label ``{"pair": number, "score": score}``.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from pydantic import FiniteFloat

from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.registry import Registry
from pipeline.modalities.text import Texts
from pipeline.tasks.base import Task, has_fields, label_column
from pipeline.tasks.metrics import SPEARMAN, Metric
from pipeline.tasks.ranking import spearman
from pipeline.tasks.scores import Case, Scores, Statistic, evidence_row
from pipeline_runtime.batching import Arrays, Batch, first
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import as_text, text_columns
from pipeline_runtime.modalities.text import tokenize
from pipeline_runtime.predictors.embeddings import TextEmbedder
from pipeline_runtime.signature import Signature

_SCORE_COLUMNS = ("score", "similarity", "similarity_score", "label")


def _looks_like_a_number(cell: Any) -> bool:
    return isinstance(cell, int | float) or bool(re.fullmatch(r"[-+]?[\d.,]+", str(cell)))


def _similarity(cell: Any, column: str) -> float | None:
    try:
        value = math.nan if cell in (None, "") else float(cell)
    except (TypeError, ValueError):
        value = math.inf
    if math.isinf(value):
        raise PipelineError(f"data: column {column!r} holds {cell!r:.40}, which is not a number")
    return None if math.isnan(value) or value == -1 else value


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    is_whole = has_fields(label, pair=int | float | str, score=int | float)
    return is_whole and math.isfinite(label["score"])


@Registry.register_task("embeddings")
class Embeddings(TextEmbedder, Task):
    modality = Texts()
    metrics: tuple[Metric, ...] = (SPEARMAN,)
    role = "embedding"
    label_rule = LabelRule('{"pair": number, "score": number}', _is_label, case_field="pair")
    hub_task = "feature-extraction"
    pools_tokens = True
    optimum = "ORTModelForFeatureExtraction", "last_hidden_state"
    hook_result = "a vector for each text or token", 2
    predicts_class = False
    can_be_cut = True
    stored_types: tuple[Any, Any, Any] = FiniteFloat, float, evidence_row(2)

    def fits_config(self, config: Mapping[str, Any]) -> bool:
        # Every bare encoder has a class without a head, whatever it encodes.
        return "vocab_size" in config

    def pre_process(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        columns = text_columns(rows, setting.options)
        scores = label_column(rows, setting, _SCORE_COLUMNS, _looks_like_a_number)
        for number, row in enumerate(rows):
            known = _similarity(row[scores], scores) if scores and len(columns) == 2 else None
            label = None if known is None else {"pair": number, "score": known}
            for name in columns:
                yield tokenize(tokenizer, setting, as_text(row[name])), label

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        pairs: dict[tuple[int, float], dict[int, np.ndarray]] = defaultdict(dict)
        samples = (row for b in batches for row in zip(first(b.arrays), b.labels, strict=True))
        for index, (vector, label) in enumerate(samples):
            if label is not None:
                unit = vector / max(float(np.linalg.norm(vector)), 1e-30)
                pairs[label["pair"], label["score"]][index] = unit
        # A pair loses a text when calibration holds the same one.
        cases = [
            Case(tuple(both), float(np.dot(*both.values())), similarity)
            for (_, similarity), both in pairs.items()
            if len(both) == 2
        ]
        if len({case.label for case in cases}) < 2:
            return Scores(doubt="every pair has the same score" if cases else None)
        table = np.array([(case.prediction, case.label) for case in cases])
        return Scores(
            None, {"spearman": self.main_statistic(table)}, (table[:, 0], table[:, 1]), cases
        )

    def main_statistic(self, table: np.ndarray) -> Statistic:
        """Return the Spearman correlation of rows that hold a cosine and a known similarity."""
        return Statistic(spearman, table, "smooth")
