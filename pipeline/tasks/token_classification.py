"""A tag for each word, scored by whole entities.

A sample's label has a class for each token: the word's on its first token, and -100 elsewhere.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import eq
from typing import Any

import numpy as np

from pipeline.data.labels.matching import Labels, match_labels
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.registry import Registry
from pipeline.modalities.text import Texts
from pipeline.tasks.base import Task, data_options, label_column
from pipeline.tasks.metrics import F1
from pipeline.tasks.scores import Case, Scores, Statistic, evidence_row, objects
from pipeline_runtime.batching import MASK, Arrays, Batch, first
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import as_text, columns_with, find_column, text_columns
from pipeline_runtime.modalities.text import tokenize
from pipeline_runtime.predictors.entities import MOST_TAGS, EntityFinder, entities, tag_names
from pipeline_runtime.signature import Signature

_IGNORED = -100
_TAG_COLUMNS = ("ner_tags", "tags", "labels", "label", "ner")


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    if not _is_list(label) or not all(isinstance(tag, int) for tag in label):
        return False
    length = first(sample).shape[-1]
    # The closing token needs no tag. A list that is shorter still has one for each word.
    is_whole = MASK not in sample or len(label) >= sample[MASK].sum() - 1
    is_known = max(label, default=0) < (model.class_count or MOST_TAGS)
    return is_whole and is_known and max(label[length:], default=_IGNORED) < 0


@Registry.register_task("token-classification")
class TokenClassification(EntityFinder, Task):
    modality = Texts()
    metrics = (F1,)
    role = "token_scores"
    label_rule = LabelRule(
        "a list with one of the model's classes, or -100, for each token", _is_label
    )
    hub_task = "token-classification"
    has_named_classes = True
    optimum = "ORTModelForTokenClassification", "logits"
    hook_result = "a class or a row of scores for each token", 3
    predicts_class = False
    stored_types = list[int], list[int], evidence_row(2)

    def class_count(self, shape: Sequence[object]) -> int | None:
        return super().class_count([None, *shape[-1:]])

    def same_answers(self, before: Sequence[Any], after: Sequence[Any]) -> list[bool]:
        hits: list[bool] = []
        for old, new in zip(before, after, strict=True):
            hits += map(eq, old, new) if len(old) == len(new) else [False]
        return hits

    def show(self, value: Any, class_names: Mapping[int, str]) -> str:
        tags = (class_names.get(tag, str(tag)) for tag in value or ())
        return " ".join(tag for tag in tags if tag not in ("O", "0")) or "no entity"

    def label_in(self, row: Mapping[str, Any], model: Signature) -> Any:
        return row.get("labels", row.get("label")) if model.class_count else None

    def pre_process(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        listed = not setting.options.text_columns and find_column(
            columns_with(rows, _is_list), ("tokens", "words")
        )
        text = listed or text_columns(rows, setting.options)[0]
        tags = label_column(rows, setting, _TAG_COLUMNS, _is_list)
        if tags is None:
            yield from ((tokenize(tokenizer, setting, as_text(row[text])), None) for row in rows)
            return
        feature = getattr(rows, "features", {}).get(tags)
        names = getattr(getattr(feature, "feature", None), "names", None)
        every_tag = Labels([tag for row in rows for tag in row[tags] or ()], names)
        classes = iter(match_labels(every_tag, setting.model, data_options(setting))[0].values)
        for row in rows:
            words = row[text] if _is_list(row[text]) else as_text(row[text]).split()
            if row[tags] is None:
                yield tokenize(tokenizer, setting, as_text(words)), None
                continue
            if len(words) != len(row[tags]):
                raise PipelineError(
                    f"data: {len(row[tags])} tags for the {len(words)} words {words}"
                )
            by_word = dict(enumerate(next(classes) for _ in words))
            encoding = tokenize(tokenizer, setting, words, is_split_into_words=True)
            popped = (by_word.pop(word, None) for word in encoding.word_ids())
            yield encoding, [_IGNORED if label is None else label for label in popped]

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        every_token, predicted, truth = [], [], []
        cases: list[Case] = []
        for batch in batches:
            for logits, label in zip(first(batch.arrays), batch.labels, strict=True):
                every_token.append(logits.argmax(axis=1) + np.where(logits.any(axis=1), 0, np.nan))
                if label is not None:
                    positions = [index for index, value in enumerate(label) if value >= 0]
                    predicted.append(logits[positions].argmax(axis=1).tolist())
                    truth.append([label[index] for index in positions])
                tags = logits.argmax(axis=1)[logits.any(axis=1)].tolist()
                cases.append(Case((len(cases),), tags, None if label is None else truth[-1]))
        # Padded positions were zeroed, and do not count.
        tokens = np.concatenate(every_token)
        if not truth:
            return Scores(tokens, cases=cases)
        names, counts = tag_names(model), []
        for sentence in zip(predicted, truth, strict=True):
            said, meant = (entities([names[index] for index in classes]) for classes in sentence)
            counts.append((2 * len(said & meant), len(said) + len(meant)))
        statistics = {"f1": self.main_statistic(np.array(counts))}
        return Scores(tokens, statistics, (objects(predicted), objects(truth)), cases)

    def main_statistic(self, table: np.ndarray) -> Statistic:
        return Statistic.micro_f1(table)
