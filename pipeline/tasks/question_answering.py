"""The span of a context that answers a question, scored as SQuAD 1.1 is.

A long context becomes several overlapping samples. Each label holds the question's number, the
context, each token's character span (``None`` outside the context) and the accepted answers.
"""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from pipeline.core.batching import MASK, Arrays, zero_padding
from pipeline.core.errors import PipelineError
from pipeline.core.signature import Signature
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.data.store import Batch
from pipeline.hooks.registry import Registry
from pipeline.modalities.text import Texts
from pipeline.tasks.base import Setting, Task, has_fields
from pipeline.tasks.columns import as_text, label_column, prompt_for, text_columns, tokenize
from pipeline.tasks.metrics import F1, Metric
from pipeline.tasks.results import Answer, tensors
from pipeline.tasks.scores import Case, Scores, Statistic, evidence_row, first, objects

_WINDOW = 384
_LONGEST_ANSWER = 30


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


def _best_span(logits: np.ndarray, label: dict[str, Any]) -> tuple[float, str, int]:
    """Its score, its text, and where that starts in the context."""
    inside = [index for index, span in enumerate(label["spans"]) if span]
    if not inside:
        return -np.inf, "", 0
    totals = logits[inside, :1] + logits[inside, 1]
    lengths = np.arange(len(inside)) - np.arange(len(inside))[:, None]
    totals = np.where((lengths >= 0) & (lengths < _LONGEST_ANSWER), totals, -np.inf)
    start, end = (label["spans"][inside[i]] for i in divmod(int(totals.argmax()), len(inside)))
    return float(totals.max()), label["context"][start[0] : end[1]], start[0]


def _words(answer: str) -> list[str]:
    plain = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", plain).split()


def word_f1(answer: str, reference: str) -> float:
    said, meant = Counter(_words(answer)), Counter(_words(reference))
    return 2 * (said & meant).total() / max(said.total() + meant.total(), 1)


@Registry.register_task("question-answering")
class QuestionAnswering(Task):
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
    takes_pairs = True
    stored_types = str, str, evidence_row(1, Annotated[float, Field(ge=0, le=1)])

    def scored_outputs(self, names: Sequence[str]) -> Sequence[str]:
        return names[:2]

    def pre_process(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        columns = text_columns(rows, setting)
        answers = label_column(rows, setting, ("answers", "answer"), lambda value: True)
        window = setting.options.max_length or min(_WINDOW, tokenizer.model_max_length)
        for number, row in enumerate(rows):
            if len(columns) == 1:
                yield tokenize(tokenizer, setting, as_text(row[columns[0]])), None
                continue
            question, context = (as_text(row[name]) for name in columns)
            fixed = setting.model.inputs[0].shape[-1]
            asked = prompt_for(tokenizer, setting.options, setting.prompt) + question.strip()
            used = len(tokenizer(asked, "", verbose=False)["input_ids"]) + 1
            if (room := (fixed if isinstance(fixed, int) else window) - used) < 2:
                raise PipelineError(f"data: a question of {used} tokens leaves its context no room")
            windows = tokenize(
                tokenizer,
                setting,
                question.strip(),
                context,
                truncation="only_second",
                max_length=window,
                stride=min(window // 3, room - 1),
                return_overflowing_tokens=True,
                return_offsets_mapping=True,
            )
            for index, offsets in enumerate(windows["offset_mapping"]):
                parts = zip(offsets, windows.sequence_ids(index), strict=True)
                label = {
                    "question": number,
                    "context": context,
                    "spans": [span if part == 1 else None for span, part in parts],
                    "answers": _texts(row[answers]) if answers else [],
                }
                yield {name: windows[name][index] for name in setting.model.names}, label

    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        if len(outputs) < 2:
            raise PipelineError(f"task: {self.name} needs two outputs, for the start and the end")
        start, end, *_ = outputs.values()
        logits = np.stack([start, end], axis=-1)
        return {
            "logits": zero_padding(logits, batch.arrays[MASK]) if MASK in batch.arrays else logits
        }

    def result(self, answer: Answer) -> Any:
        windows = zip(answer.outputs, answer.samples, strict=True)
        spans = [_best_span(first(x)[0], s.labels[0]) for x, s in windows if s.labels[0]]
        if not spans:
            return tensors(answer)
        score, text, start = max(spans)
        return {"answer": text, "score": score, "start": start, "end": start + len(text)}

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        best: dict[int, tuple[float, str, int]] = {}
        accepted, windows = {}, defaultdict(list)
        samples = (row for b in batches for row in zip(b.arrays["logits"], b.labels, strict=True))
        for index, (logits, label) in enumerate(samples):
            if label is not None:
                found, number = _best_span(logits, label), label["question"]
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
        """Each row holds one answer's F1."""
        return Statistic(np.mean, table)
