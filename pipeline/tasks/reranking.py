"""A cross-encoder's score for each pair of a query and a candidate, judged by the order they give.

Each pair is a sample. Its label is its query's, with the candidate's id under ``document``.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.registry import Registry
from pipeline.tasks import TASKS
from pipeline.tasks.any_input import AnyInputTask, outputs_and_labels
from pipeline.tasks.base import has_fields
from pipeline.tasks.relevance import (
    NDCG,
    RECALLS,
    STORED_TYPES,
    Ranking,
    best_first,
    is_query,
    mean_over_queries,
    score_rankings,
)
from pipeline.tasks.scores import Scores, Statistic
from pipeline_runtime.batching import Arrays, Batch
from pipeline_runtime.predictors.numbers import Reranker
from pipeline_runtime.signature import Signature


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    return is_query(label) and has_fields(label, document=str | int)


@Registry.register_task("reranking")
class Reranking(Reranker, AnyInputTask):
    metrics = (NDCG, RECALLS[10])
    role = "values"
    label_rule = LabelRule(
        '{"query": id, "document": id, "grades": {document: number}}',
        _is_label,
        case_field="query",
        has_corpus=True,
    )
    hook_result = "a number", 2
    takes_any_input = False
    stored_types = STORED_TYPES

    def searches_with(self, model: Signature) -> bool:
        is_head = TASKS[model.task].is_classifier or TASKS[model.task].takes_any_input
        return is_head and "input_ids" in model.names and model.gives_one_score

    def hub_tag(self, model: Signature | None, hints: str) -> str | None:
        return "text-ranking"

    def label_in(self, row: Any, model: Signature) -> Any:
        return row["label"] if is_query(row.get("label")) else None

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        outputs, labels = outputs_and_labels(batches)
        pairs = defaultdict(list)
        for index, label in enumerate(labels):
            if label is not None:
                pairs[label["query"]].append(index)
        rankings = []
        # A lone candidate has no order, as in calibration data.
        for own in (own for own in pairs.values() if len(own) > 1):
            names, grades = [str(labels[i]["document"]) for i in own], labels[own[0]]["grades"]
            mean = np.mean([max(grades.get(name, 0), 0) for name in names])
            found = best_first(outputs[own, 0], np.array(names))
            rankings.append(Ranking(tuple(own), grades, found, float(mean)))
        return score_rankings(rankings, [10])

    def main_statistic(self, table: np.ndarray) -> Statistic:
        """Return the mean of rows that each hold one query's nDCG."""
        return mean_over_queries(table)
