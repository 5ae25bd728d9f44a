"""The span of a context that answers a question, scored as SQuAD 1.1 is.

Each label is that of ``AnswerFinder``, with the accepted answers.
"""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.registry import Registry
from pipeline.modalities.text import Texts
from pipeline.tasks.base import Task, has_fields, label_column
from pipeline.tasks.metrics import F1, Metric
from pipeline.tasks.scores import Case, Scores, Statistic, evidence_row, objects
from pipeline_runtime.batching import Arrays, Batch, first
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.predictors.answers import AnswerFinder, best_span
from pipeline_runtime.signature import Signature


def _texts(answers: Any) -> list[str]:
    if isinstance(answers, Mapping):
        return _texts(answers["text"])
    if isinstance(answers, list):
        return [text for answer in answers for text in _texts(answer)]
    return [] if answers in (None, "") else [str(answers)]


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    return (
        has_fields(label, question=int | float | str, context=str, spans=list, answers=list)
        and all(isinstance(answer, str) for answer in label["answers"])
        and all(
            not s or (type(s) is list and [*map(type, s)] == [int, int]) for s in label["spans"]
        )
        and not any(label["spans"][first(sample).shape[-1] :])
    )


def _words(answer: str) -> list[str]:
    plain = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", plain).split()


def word_f1(answer: str, reference: str) -> float:
    said, meant = Counter(_words(answer)), Counter(_words(reference))
    return 2 * (said & meant).total() / max(said.total() + meant.total(), 1)


@Registry.register_task("question-answering")
class QuestionAnswering(AnswerFinder, Task):
    modality = Texts()
    metrics = (F1, Metric(name="exact_match", title="Exact match", is_percentage=True, style=".2f"))
    role = "token_scores"
    label_rule = LabelRule(
        '{"question": number, "context": text, "spans": a range or None for each token, '
        '"answers": texts}',
        _is_label,
        case_field="question",
    )
    hub_task = "question-answering"
    optimum = "ORTModelForQuestionAnswering", "start_logits"
    hook_result = "a dict of the start and the end score of each token", 3
    predicts_class = False
    predicts_words = True
    stored_types = str, str, evidence_row(1, Annotated[float, Field(ge=0, le=1)])

    def pre_process(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        column = label_column(rows, setting, ("answers", "answer"), lambda value: True)
        for inputs, label in super().pre_process(rows, tokenizer, setting):
            answers = _texts(rows[label["question"]][column]) if label and column else []
            yield inputs, label and label | {"answers": answers}

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        best: dict[int, tuple[float, str, int]] = {}
        accepted, windows = {}, defaultdict(list)
        samples = (row for b in batches for row in zip(b.arrays["logits"], b.labels, strict=True))
        for index, (logits, label) in enumerate(samples):
            if label is not None:
                found, number = best_span(logits, label), label["question"]
                best[number] = max(found, best.get(number, found))
                accepted[number] = label["answers"]
                windows[number].append(index)
        cases = [
            Case(tuple(windows[number]), answer, next(iter(accepted[number]), None))
            for number, (_, answer, _) in best.items()
        ]
        if not cases:
            return Scores()
        predictions = objects([case.prediction for case in cases])
        pairs = [(best[number][1], answers) for number, answers in accepted.items() if answers]
        if not pairs:
            return Scores(predictions, cases=cases)
        exact = np.array([_words(said) in map(_words, answers) for said, answers in pairs])
        overlap = np.array([[max(word_f1(said, a) for a in answers)] for said, answers in pairs])
        said, meant = zip(*pairs, strict=True)
        statistics = {"exact_match": Statistic.rate(exact), "f1": self.main_statistic(overlap)}
        return Scores(predictions, statistics, (objects(said), objects(meant)), cases)

    def main_statistic(self, table: np.ndarray) -> Statistic:
        """Return the mean of rows that each hold one answer's F1."""
        return Statistic(np.mean, table)
