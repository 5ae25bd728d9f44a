"""The span of a context that answers a question.

A long context becomes several overlapping samples. Each label holds the question's number, the
context, and each token's character span, which is ``None`` outside the context.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pipeline_runtime.batching import MASK, Arrays, Batch, first, zero_padding
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import as_text, text_columns
from pipeline_runtime.modalities.text import prompt_for, tokenize
from pipeline_runtime.predictors.base import Predictor
from pipeline_runtime.predictors.results import Answer, tensors

_WINDOW = 384
_LONGEST_ANSWER = 30


def best_span(logits: np.ndarray, label: dict[str, Any]) -> tuple[float, str, int]:
    """Return the best answer's score, its text, and where it starts in the context."""
    inside = [index for index, span in enumerate(label["spans"]) if span]
    if not inside:
        return -np.inf, "", 0
    totals = logits[inside, :1] + logits[inside, 1]
    lengths = np.arange(len(inside)) - np.arange(len(inside))[:, None]
    totals = np.where((lengths >= 0) & (lengths < _LONGEST_ANSWER), totals, -np.inf)
    start, end = (label["spans"][inside[i]] for i in divmod(int(totals.argmax()), len(inside)))
    return float(totals.max()), label["context"][start[0] : end[1]], start[0]


class AnswerFinder(Predictor):
    takes_pairs = True

    def pre_process(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        columns = text_columns(rows, setting.options)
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
                }
                yield {name: windows[name][index] for name in setting.model.names}, label

    def scored_outputs(self, names: Sequence[str]) -> Sequence[str]:
        return names[:2]

    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        if len(outputs) < 2:
            raise PipelineError(
                "task: question-answering needs two outputs, for the start and the end"
            )
        start, end, *_ = outputs.values()
        logits = np.stack([start, end], axis=-1)
        return {
            "logits": zero_padding(logits, batch.arrays[MASK]) if MASK in batch.arrays else logits
        }

    def result(self, answer: Answer) -> Any:
        windows = zip(answer.outputs, answer.samples, strict=True)
        spans = [best_span(first(x)[0], s.labels[0]) for x, s in windows if s.labels[0]]
        if not spans:
            return tensors(answer)
        score, text, start = max(spans)
        return {"answer": text, "score": score, "start": start, "end": start + len(text)}
