"""Scoring a ranking of documents for each query, as trec_eval does.

nDCG@10 = Σ grade(dᵢ) / log₂(i + 1) over the first ten, divided by the same sum for the best order
of all judged documents. A query's label holds ``{"query": id, "grades": {document: grade}}``.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from pipeline.tasks.base import has_fields
from pipeline.tasks.metrics import Metric
from pipeline.tasks.scores import Case, Scores, Statistic, evidence_row, objects

NDCG = Metric(name="ndcg10", title="nDCG@10", is_percentage=True, style=".2f")
RECALLS = {
    depth: Metric(name=f"recall{depth}", title=f"Recall@{depth}", is_percentage=True, style=".2f")
    for depth in (10, 100)
}
STORED_TYPES = str, str, evidence_row(1, Annotated[float, Field(ge=0, le=1)])

_DISCOUNTS = 1 / np.log2(np.arange(2, 12))
_SHOWN = 3


def is_query(label: Any) -> bool:
    is_whole = has_fields(label, query=str | int, grades=dict)
    return is_whole and all(isinstance(grade, int | float) for grade in label["grades"].values())


def best_first(scores: np.ndarray, names: np.ndarray) -> list[str]:
    """Return as many of the best names as metrics read. As in trec_eval, later ones win ties."""
    scores = np.nan_to_num(scores, nan=-np.inf)
    count = min(max(RECALLS), len(scores))
    near = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return names[near[np.lexsort((names[near], scores[near]))[::-1][:count]]].tolist()


@dataclass(frozen=True)
class Ranking:
    samples: tuple[int, ...]
    grades: Mapping[str, float]
    documents: Sequence[str]
    """The ranked documents, the best first."""
    mean_grade: float
    """The mean grade of all the documents that were ranked."""

    @property
    def relevant(self) -> list[str]:
        return [name for name, grade in self.grades.items() if grade > 0]

    @property
    def found(self) -> list[float]:
        return [max(self.grades.get(name, 0), 0) for name in self.documents]

    def ndcg(self, grades: Sequence[float]) -> float:
        best = sorted(map(self.grades.__getitem__, self.relevant), reverse=True)
        gained, ideal = (np.dot(x[:10], _DISCOUNTS[: len(x)]) for x in (grades, best))
        return min(float(gained / ideal), 1) if ideal else 0

    def recall(self, depth: int) -> float:
        return np.count_nonzero(self.found[:depth]) / max(len(self.relevant), 1)

    def case(self) -> Case:
        said = f"{self.documents[0]} first"
        if not self.grades:
            return Case(self.samples, said)
        ranks = ", ".join(map(str, np.flatnonzero(self.found[:10]) + 1))
        said += f"; relevant at {ranks}" if ranks else "; none relevant in the first 10"
        names, more = self.relevant[:_SHOWN], len(self.relevant) - _SHOWN
        meant = ", ".join(names) + f" and {more} more" * (more > 0)
        return Case(self.samples, said, meant or "none relevant")


def mean_over_queries(values: Any) -> Statistic:
    return Statistic(np.mean, np.reshape(values, (-1, 1)))


def score_rankings(rankings: Sequence[Ranking], depths: Sequence[int]) -> Scores:
    """Score the rankings. Agreement compares only the first document of each."""
    if not rankings:
        return Scores()
    firsts = objects([ranking.documents[0] for ranking in rankings])
    cases = [ranking.case() for ranking in rankings]
    if not (judged := [ranking for ranking in rankings if ranking.grades]):
        return Scores(firsts, cases=cases)
    values = {NDCG.name: [x.ndcg(x.found) for x in judged]}
    values |= {RECALLS[depth].name: [x.recall(depth) for x in judged] for depth in depths}
    return Scores(
        firsts,
        {name: mean_over_queries(each) for name, each in values.items()},
        (objects([x.documents for x in judged]), objects([x.grades for x in judged])),
        cases,
        chance=float(np.mean([x.ndcg([x.mean_grade] * len(x.documents)) for x in judged])),
    )
