"""Recovering one hidden token in each text. The label is ``{"position": ..., "token": ...}``."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.core.batching import MASK, Arrays
from pipeline.core.errors import PipelineError
from pipeline.core.signature import Signature
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.data.store import Batch
from pipeline.hooks.registry import Registry
from pipeline.modalities.text import Texts
from pipeline.tasks.base import Setting, Task, has_fields
from pipeline.tasks.columns import as_text, prompt_for, text_columns, tokenize
from pipeline.tasks.metrics import ACCURACY, TOP5
from pipeline.tasks.results import Answer, Ranked, as_distribution
from pipeline.tasks.scores import Scores, first

_GUESSES = 10


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    length = first(sample).shape[-1]
    return has_fields(label, position=int, token=int) and -length <= label["position"] < length


@Registry.register_task("fill-mask")
class FillMask(Task):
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
        """Also from transformers' row of labels, with -100 for each token that is not hidden."""
        label: Any = row.get("label")
        if np.ndim(label) != 1:
            return label if isinstance(label, Mapping) else None
        hidden = np.flatnonzero(np.asarray(label) >= 0)
        tokens = np.asarray(label)[hidden]
        return {"position": int(hidden[0]), "token": int(tokens[0])} if len(hidden) else None

    def pre_process(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        column = text_columns(rows, setting)[0]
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

    def pre_process_input(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        """Yield a sample for each hidden token. A long text is cut to a window around each."""
        text = as_text(rows[0][text_columns(rows, setting)[0]])
        fixed = setting.model.inputs[0].shape[-1]
        length = fixed if isinstance(fixed, int) else setting.options.max_length
        length = length or tokenizer.model_max_length
        whole = prompt_for(tokenizer, setting.options, setting.prompt) + text
        found = tokenizer(whole, return_special_tokens_mask=True, verbose=False)
        ids, is_added = np.array(found["input_ids"]), np.array(found["special_tokens_mask"], bool)
        if not len(hidden := np.flatnonzero(ids == tokenizer.mask_token_id)):
            raise PipelineError(f"expected a text with {tokenizer.mask_token} in it")
        inputs = tokenize(tokenizer, replace(setting, doubts=None), text)
        words, room = np.flatnonzero(~is_added), length - is_added.sum()
        for position in hidden:
            is_kept = np.ones(len(ids), bool)
            if len(ids) > length:
                is_kept[words[np.argsort(np.abs(words - position), kind="stable")[room:]]] = False
                inputs = {**inputs, "input_ids": ids[is_kept]}
            # Any padding may come first.
            place = is_kept[:position].sum() + inputs[MASK].index(1)
            yield inputs, {"position": int(place), "token": 0}

    def result(self, answer: Answer) -> Ranked | list[Ranked]:
        guesses = []
        for outputs in answer.outputs:
            chances = as_distribution(first(outputs)[0])
            best = np.argsort(-chances, kind="stable")[:_GUESSES].tolist()
            words = (answer.processor.decode([token]).strip() for token in best)
            pairs = zip(words, chances[best].tolist(), strict=True)
            guesses.append([{"label": word, "score": chance} for word, chance in pairs])
        return guesses[0] if len(guesses) == 1 else guesses

    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        """One position's logits. All of them would take gigabytes."""
        positions = [label["position"] if label else 0 for label in batch.labels]
        return {"logits": first(outputs)[np.arange(len(positions)), positions]}

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        tokens = (
            Batch(b.arrays, [label and label["token"] for label in b.labels]) for b in batches
        )
        return super().score(tokens, model)
