"""A text for a text, such as a translation or a summary, scored by chrF as sacreBLEU has it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.registry import Registry
from pipeline.modalities.text import Texts
from pipeline.tasks.base import label_column
from pipeline.tasks.generative import GenerativeTask, choices_in, texts_in, without_logits
from pipeline.tasks.metrics import Metric
from pipeline.tasks.scores import Case, Scores, Statistic, evidence_row, objects
from pipeline_runtime.batching import Batch
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import as_text
from pipeline_runtime.modalities.text import tokenize
from pipeline_runtime.predictors.writing import (
    Translator,
    source_columns,
    with_languages_as_columns,
)
from pipeline_runtime.signature import Signature

_TARGETS = ("target", "target_text", "reference", "translation", "summary", "highlights", "label")
# For each of six lengths of character n-grams: the text's, the reference's, and those in both.
_COUNTS = 18


def _chrf(counts: np.ndarray) -> float:
    """Return the F2 of the mean precision and the mean recall, over the lengths that occur."""
    said, meant, shared = counts.reshape(-1, 3).T
    occurs = (said > 0) & (meant > 0)
    if not shared.any():
        return 0
    precision, recall = (np.mean(shared[occurs] / total[occurs]) for total in (said, meant))
    return float(5 * precision * recall / (4 * precision + recall))


def _counts(said: str, meant: str) -> np.ndarray:
    from sacrebleu.metrics.helpers import extract_all_char_ngrams

    pairs = zip(*(extract_all_char_ngrams(x, _COUNTS // 3) for x in (said, meant)), strict=True)
    return np.ravel([(a.total() * bool(b), b.total(), (a & b).total()) for a, b in pairs])


@Registry.register_task("translation")
class Translation(Translator, GenerativeTask):
    aliases = ("summarization", "text2text-generation", "seq2seq")
    modality = Texts()
    metrics = (Metric(name="chrf", title="chrF", is_percentage=True, style=".2f"),)
    label_rule = LabelRule("a text", lambda label, *_: isinstance(label, str))
    hub_task = "text2text-generation"
    advice = (
        "Name the input's column in data.text_columns, and the reference's in data.label_column.",
        'T5 needs a prompt, such as data.prompts: {input: "translate English to German: "}',
    )
    optimum = "ORTModelForSeq2SeqLM", "logits"
    predicts_words = True
    stored_types = str, str, evidence_row(2 + _COUNTS)

    def hub_tag(self, model: Signature | None, hints: str) -> str | None:
        return "summarization" if re.search("summar|highlights", hints.lower()) else "translation"

    def label_in(self, row: Mapping[str, Any], model: Signature) -> Any:
        return label if isinstance(label := row.get("label"), str) else None

    def pre_process(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        rows = with_languages_as_columns(rows)
        target = label_column(rows, setting, _TARGETS, lambda cell: isinstance(cell, str))
        columns = source_columns(rows, setting.options.model_copy(update={"label_column": target}))
        for row in rows:
            text = " ".join(as_text(row[name]) for name in columns)
            reference = as_text(row[target]).strip() if target else None
            yield tokenize(tokenizer, setting, text), reference or None

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        light = without_logits(batches)
        pairs = texts_in(light)
        cases = [Case((i,), text.strip(), label) for i, (text, label) in enumerate(pairs)]
        if not (known := [(case.prediction, case.label) for case in cases if case.label]):
            return Scores(choices_in(light), cases=cases)
        table = np.array([(_chrf(x), 1, *x) for x in (_counts(*pair) for pair in known)])
        said, meant = map(objects, zip(*known, strict=True))
        # Any text of the language shares many n-grams with the reference.
        unrelated = _chrf(sum(map(_counts, np.roll(said, 1), meant), np.zeros(_COUNTS)))
        statistics = {"chrf": self.main_statistic(table)}
        return Scores(choices_in(light), statistics, (said, meant), cases, unrelated)

    def main_statistic(self, table: np.ndarray) -> Statistic:
        """Return the corpus chrF of rows that hold a text's own as a fraction, then its counts."""
        return Statistic(lambda rows: _chrf(rows[:, 2:].sum(axis=0)), table, "smooth")
