"""The likeliest tokens for each mask in a text."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline_runtime.batching import MASK, Arrays, Batch, first
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import as_text, text_columns
from pipeline_runtime.modalities.text import prompt_for, tokenize
from pipeline_runtime.predictors.base import Predictor
from pipeline_runtime.predictors.chances import as_distribution
from pipeline_runtime.predictors.results import Answer, Ranked

_GUESSES = 10


class MaskFiller(Predictor):
    decodes_tokens = True

    def pre_process_input(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        """Yield a sample for each hidden token. A long text is cut to a window around each."""
        text = as_text(rows[0][text_columns(rows, setting.options)[0]])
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

    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        """Keep one position's logits, since all of them would take gigabytes."""
        positions = [label["position"] if label else 0 for label in batch.labels]
        return {"logits": first(outputs)[np.arange(len(positions)), positions]}

    def result(self, answer: Answer) -> Ranked | list[Ranked]:
        guesses = []
        for outputs in answer.outputs:
            chances = as_distribution(first(outputs)[0])
            best = np.argsort(-chances, kind="stable")[:_GUESSES].tolist()
            words = (answer.processor.decode([token]).strip() for token in best)
            pairs = zip(words, chances[best].tolist(), strict=True)
            guesses.append([{"label": word, "score": chance} for word, chance in pairs])
        return guesses[0] if len(guesses) == 1 else guesses
