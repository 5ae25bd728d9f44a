"""A vector for each query and each document, scored by the documents that the queries find.

A document's label is ``{"document": id}``. A query's may also name its ``own`` document, which it
must not find, and the ``similarity`` that the model was trained for.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.registry import Registry
from pipeline.tasks import TASKS
from pipeline.tasks.base import has_fields
from pipeline.tasks.embeddings import Embeddings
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
from pipeline_runtime.batching import Arrays, Batch, first
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import as_text, text_columns
from pipeline_runtime.modalities.text import tokenize
from pipeline_runtime.predictors.embeddings import Retriever
from pipeline_runtime.signature import Signature

_OLD_INDEX = NDCG.model_copy(
    update={"name": "ndcg10_fp32_index", "title": "nDCG@10 in fp32's index"}
)
_QUERIES_AT_ONCE, _NARROWEST = 64, 32


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    return is_query(label) or (has_fields(label, document=str | int) and "query" not in label)


def _similarities(queries: np.ndarray, documents: np.ndarray, kind: str) -> np.ndarray:
    if kind in ("euclidean", "manhattan"):
        return -cdist(queries, documents, "cityblock" if kind == "manhattan" else kind)
    # In float32 a product's last digit depends on its place, and equal documents would not tie.
    products = np.matmul(queries, documents.T, dtype=np.float64).astype(np.float32)
    # A query's own length changes no order.
    lengths = np.sqrt(np.einsum("ij,ij->i", documents, documents)).clip(1e-30)
    return products / lengths if kind == "cosine" else products


@dataclass(frozen=True)
class _Vectors:
    places: Sequence[int]
    labels: Sequence[Any]
    values: np.ndarray

    @classmethod
    def read(cls, batches: Iterable[Batch]) -> tuple["_Vectors", "_Vectors"]:
        """Return the vectors of the queries, and those of the documents."""
        sides: tuple[list[Any], list[Any]] = [], []
        samples = (row for b in batches for row in zip(b.labels, first(b.arrays), strict=True))
        for place, (label, vector) in enumerate(samples):
            if label is not None:
                sides["query" not in label].append((place, label, vector))
        queries, documents = (
            cls([x[0] for x in side], [x[1] for x in side], np.array([x[2] for x in side], "f4"))
            for side in sides
        )
        return queries, documents


def _search(queries: _Vectors, index: _Vectors) -> Iterator[Ranking]:
    names = np.array([str(label["document"]) for label in index.labels])
    known = set(names.tolist())
    for start in range(0, len(queries.labels) if len(names) > 1 else 0, _QUERIES_AT_ONCE):
        some, kind = slice(start, start + _QUERIES_AT_ONCE), queries.labels[0].get("similarity")
        with np.errstate(all="ignore"):
            scores = _similarities(queries.values[some], index.values, kind or "cosine")
        for place, label, row in zip(
            queries.places[some], queries.labels[some], scores, strict=True
        ):
            others = names != label["own"] if "own" in label else slice(None)
            total = sum(max(grade, 0) for name, grade in label["grades"].items() if name in known)
            found = best_first(row[others], names[others])
            yield Ranking((place,), label["grades"], found, total / len(names))


def _in_old_index(scores: Scores) -> dict[str, Statistic]:
    return {_OLD_INDEX.name: scores.statistics[NDCG.name]} if scores.statistics else {}


@Registry.register_task("retrieval")
class Retrieval(Retriever, Embeddings):
    metrics = (NDCG, *RECALLS.values(), _OLD_INDEX)
    label_rule = LabelRule(
        '{"document": id} or {"query": id, "grades": {document: number}}',
        _is_label,
        case_field="query",
        has_corpus=True,
    )
    stored_types = STORED_TYPES
    # A corpus's token vectors would fill the disk.
    stored_values = 2**11

    def searches_with(self, model: Signature) -> bool:
        """Tell whether the model embeds texts, as a wide classifier of unnamed classes may."""
        task, is_wide = TASKS[model.task], (model.class_count or _NARROWEST) >= _NARROWEST
        is_guessed = task.is_classifier and is_wide and not model.class_names
        return "input_ids" in model.names and (task.pools_tokens or is_guessed)

    def pre_process(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        """Yield the tokenized queries and documents. The texts of a plain table are documents."""
        column = text_columns(rows, setting.options)[-1]
        for row in rows:
            label = row["label"] if isinstance(row.get("label"), dict) else None
            is_asked = is_query(label)
            if label and is_asked:
                label = label | {"similarity": getattr(tokenizer, "similarity", None)}
            prompted = replace(setting, prompt="query" if is_asked else "document")
            yield tokenize(tokenizer, prompted, as_text(row[column])), label

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        scores = score_rankings(list(_search(*_Vectors.read(batches))), list(RECALLS))
        return replace(scores, statistics=scores.statistics | _in_old_index(scores))

    def score_together(
        self, reference: Iterable[Batch], final: Iterable[Batch]
    ) -> dict[str, Statistic]:
        """Score the final model's queries against fp32's documents."""
        rankings = list(_search(_Vectors.read(final)[0], _Vectors.read(reference)[1]))
        return _in_old_index(score_rankings(rankings, ()))

    def main_statistic(self, table: np.ndarray) -> Statistic:
        """Return the mean of rows that each hold one query's nDCG."""
        return mean_over_queries(table)
