"""Transcripts and their word error rate, whatever kind of model wrote them.

A sample's label is its transcript. The pieces of a long recording share the label
``{"clip": number, "text": transcript}``, and are scored together.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from typing import Any
from zlib import crc32

import numpy as np
from rapidfuzz.distance import Levenshtein

from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.modalities.audio import Audio
from pipeline.tasks.base import Task, has_fields, label_column
from pipeline.tasks.metrics import Metric
from pipeline.tasks.scores import Case, Scores, Statistic, evidence_row, objects
from pipeline_runtime.batching import Arrays
from pipeline_runtime.modalities.audio import recording_in
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import TRANSCRIPT_COLUMNS, as_text
from pipeline_runtime.signature import Role, Signature

WER = Metric(name="wer", title="WER", is_percentage=True, style=".2f", higher_is_better=False)
CER = WER.model_copy(update={"name": "cer", "title": "CER"})

_APOSTROPHES = str.maketrans(dict.fromkeys("\u2018\u2019\u02bc`\u00b4", "'"))
MOSTLY_WRONG = 0.75
_CONTEXT_WORDS = 6


def normalized(text: str) -> str:
    """Return the text in lower case and without punctuation, except apostrophes inside words."""
    text = unicodedata.normalize("NFKC", text.translate(_APOSTROPHES)).casefold()
    kept = (c if c == "'" or unicodedata.category(c)[0] != "P" else " " for c in text)
    # Turkish dotted I folds into i and a dot, and invisible characters belong to no word.
    text = re.sub("(?<=i)\u0307|[\u00ad\u200b\u200e\u200f\ufeff]", "", "".join(kept))
    return " ".join(filter(None, (word.strip("'") for word in text.split())))


def edit_counts(said: Iterable[Sequence[Any]], meant: Iterable[Sequence[Any]]) -> np.ndarray:
    """Return for each pair the reference's length less the edit distance, and that length."""
    pairs = zip(said, meant, strict=True)
    return np.array([(len(b) - Levenshtein.distance(a, b), len(b)) for a, b in pairs])


def error_rate(counts: np.ndarray) -> Statistic:
    """Return the total edits over the references' total length, as jiwer does."""
    return Statistic(lambda rows: np.diff(rows).sum() / max(rows[:, 1].sum(), 1), counts)


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    return isinstance(label, str) or has_fields(label, clip=int | str, text=str)


class ErrorRateTask(Task):
    """The base of tasks that write a text down, and are judged by the edits that it needs."""

    predicts_class = False
    predicts_words = True
    stored_types = str, str, evidence_row(2)

    def main_statistic(self, table: np.ndarray) -> Statistic:
        return error_rate(table)

    def agreement(self, before: Sequence[Any], after: Sequence[Any]) -> np.ndarray:
        """Count each text's unchanged words and all its words. An added word counts as changed."""
        counts = edit_counts(map(str.split, after), map(str.split, before))
        return counts - np.minimum(counts[:, :1], 0)

    def concealed(self, value: Any) -> str:
        """Give each word four bits, which still shows all but one in 16 of the changed words."""
        return " ".join(f"{crc32(word.encode()) % 16:x}" for word in value.split())

    def show(self, value: Any, class_names: Mapping[int, str]) -> str:
        return value or "no words"

    def aligned(self, before: Any, after: Any) -> list[tuple[str, str]]:
        old, new, parts = before.split(), after.split(), []
        for is_same, run in groupby(Levenshtein.opcodes(old, new), lambda x: x.tag == "equal"):
            edits = [*run]
            was = old[edits[0].src_start : edits[-1].src_end]
            now = new[edits[0].dest_start : edits[-1].dest_end]
            if is_same and len(was) > 3 * _CONTEXT_WORDS:
                was = now = [*was[:_CONTEXT_WORDS], "…", *was[-_CONTEXT_WORDS:]]
            parts.append((" ".join(was), " ".join(now)))
        return parts


class Transcription(ErrorRateTask):
    """The base of speech tasks. Each adds ``score``, which decodes and calls ``score_texts``."""

    modality: Audio = Audio()
    metrics = (WER, CER)
    role: Role = "token_scores"
    label_rule = LabelRule("a transcript", _is_label, case_field="clip")

    def complete(self, model: Signature) -> Signature:
        inputs = self.modality.with_usual_lengths(model.inputs)
        return super().complete(model.model_copy(update={"inputs": inputs}))

    def label_in(self, row: Mapping[str, Any], model: Signature) -> Any:
        texts = (row.get(name) for name in ("label", *TRANSCRIPT_COLUMNS))
        return next((text for text in texts if isinstance(text, str)), None)

    def pre_process(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        names, has_columns = (*TRANSCRIPT_COLUMNS, "label"), isinstance(rows[0], Mapping)
        column = label_column(rows, setting, names, lambda cell: True) if has_columns else None
        for number, row in enumerate(rows):
            audio, text = row if isinstance(row, tuple | list) else (row, column and row[column])
            samples = self.modality.pieces(recording_in(audio), processor, setting.model)
            text, head = as_text(text), list(islice(samples, 2))
            label = {"clip": number, "text": text} if head[1:] else text or None
            yield from ((inputs, label) for inputs in chain(head, samples))

    def score_texts(self, texts: Iterable[tuple[str, Any]]) -> Scores:
        """Score pairs of what the model wrote for a sample and that sample's label."""
        clips: dict[Any, list[tuple[int, str, str]]] = {}
        for index, (text, label) in enumerate(texts):
            clip, meant = (label["clip"], label["text"]) if type(label) is dict else ((), label)
            clips.setdefault((index,) if clip == () else clip, []).append((index, text, meant))
        cases = [
            Case(indices, normalized(" ".join(said)), normalized(meant[0] or "") or None)
            for indices, said, meant in (zip(*pieces, strict=True) for pieces in clips.values())
        ]
        if not (known := [(case.prediction, case.label) for case in cases if case.label]):
            return Scores(cases=cases)
        said, meant = zip(*known, strict=True)
        words = self.main_statistic(edit_counts(map(str.split, said), map(str.split, meant)))
        statistics, doubt = {"wer": words, "cer": error_rate(edit_counts(said, meant))}, None
        if (rate := words.function(words.table)) >= MOSTLY_WRONG:
            doubt = (
                f"fp32's WER is {rate:.0%}. Check that the transcripts belong to the recordings, "
                "are in the model's language, and have spaces between their words"
            )
        return Scores(None, statistics, (objects(said), objects(meant)), cases, doubt=doubt)
