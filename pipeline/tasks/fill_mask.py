"""Recovering one hidden token in each text. The label is ``{"position": ..., "token": ...}``."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.registry import Registry
from pipeline.modalities.text import Texts
from pipeline.tasks.base import Task, has_fields
from pipeline.tasks.metrics import ACCURACY, TOP5
from pipeline.tasks.scores import Scores
from pipeline_runtime.batching import Arrays, Batch, first
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import as_text, text_columns
from pipeline_runtime.modalities.text import tokenize
from pipeline_runtime.predictors.masks import MaskFiller
from pipeline_runtime.signature import Signature


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    length = first(sample).shape[-1]
    return has_fields(label, position=int, token=int) and -length <= label["position"] < length


@Registry.register_task("fill-mask")
class FillMask(MaskFiller, Task):
    modality = Texts()
    metrics = (ACCURACY, TOP5)
    label_rule = LabelRule('{"position": index of a token, "token": id}', _is_label)
    hub_task = "fill-mask"
    optimum = "ORTModelForMaskedLM", "logits"
    hook_result = "a row of scores for each token", 2
    predicts_words = True

    def class_names(self, model: Signature, parts: Any, used: list[int]) -> dict[int, str]:
        if not parts.tokenizer:
            return super().class_names(model, parts, used)
        return dict(zip(used, parts.tokenizer.convert_ids_to_tokens(used), strict=True))

    def label_in(self, row: Mapping[str, Any], model: Signature) -> Any:
        """Return a row's label, also from transformers' labels, with -100 where none is hidden."""
        label: Any = row.get("label")
        if np.ndim(label) != 1:
            return label if isinstance(label, Mapping) else None
        hidden = np.flatnonzero(np.asarray(label) >= 0)
        tokens = np.asarray(label)[hidden]
        return {"position": int(hidden[0]), "token": int(tokens[0])} if len(hidden) else None

    def pre_process(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        column = text_columns(rows, setting.options)[0]
        for row in rows:
            text = as_text(row[column])
            encoding = tokenize(tokenizer, setting, text, return_special_tokens_mask=True)
            words = np.flatnonzero(np.array(encoding["special_tokens_mask"]) == 0)
            if not len(words):
                continue
            # Chosen by the text, so that a text in both splits is still seen to be the same.
            position = int(words[zlib.crc32(text.encode()) % len(words)])
            label = {"position": position, "token": encoding["input_ids"][position]}
            encoding["input_ids"][position] = tokenizer.mask_token_id
            yield encoding, label

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        tokens = (
            Batch(b.arrays, [label and label["token"] for label in b.labels]) for b in batches
        )
        return super().score(tokens, model)
