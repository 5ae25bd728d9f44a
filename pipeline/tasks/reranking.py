"""A cross-encoder's score for each pair of a query and a candidate, judged by the order they give.

Each pair is a sample. Its label is its query's, with the candidate's id under ``document``.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.core.batching import Arrays
from pipeline.core.errors import PipelineError
from pipeline.core.signature import Signature
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.data.store import Batch
from pipeline.hooks.registry import Registry
from pipeline.tasks import TASKS
from pipeline.tasks.any_input import AnyInputTask, outputs_and_labels
from pipeline.tasks.base import Setting, has_fields
from pipeline.tasks.columns import as_text, prompt_for, text_columns, tokenize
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
from pipeline.tasks.results import Answer
from pipeline.tasks.scores import Scores, Statistic, first


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    return is_query(label) and has_fields(label, document=str | int)


@Registry.register_task("reranking")
class Reranking(AnyInputTask):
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
    takes_pairs = True
    stored_types = STORED_TYPES

    def searches_with(self, model: Signature) -> bool:
        is_head = TASKS[model.task].is_classifier or TASKS[model.task].takes_any_input
        return is_head and "input_ids" in model.names and model.gives_one_score

    def pre_process(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        if len(columns := text_columns(rows, setting)) != 2:
            raise PipelineError(
                f"task: {self.name} needs a model with one or two classes, and a BEIR folder or "
                "pairs of texts"
            )
        prompt = prompt_for(tokenizer, setting.options, "document", is_first=False)
        for row in rows:
            query, document = (as_text(row[name]) for name in columns)
            label = row["label"] if is_query(row.get("label")) else None
            yield (
                tokenize(tokenizer, replace(setting, prompt="query"), query, prompt + document),
                label,
            )

    def label_in(self, row: Any, model: Signature) -> Any:
        return row["label"] if is_query(row.get("label")) else None

    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        """Of two classes, the second is the relevant one."""
        scores = first(super().keep(outputs, batch))
        if scores.shape[1] > 2:
            raise PipelineError(f"task: {self.name} needs one score, not {scores.shape[1]}")
        return (
            {"relevance": np.diff(scores)} if scores.shape[1] == 2 else super().keep(outputs, batch)
        )

    def result(self, answer: Answer) -> float:
        return float(answer.main.item())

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
        """Each row holds one query's nDCG."""
        return mean_over_queries(table)
