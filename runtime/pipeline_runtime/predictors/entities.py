"""The entities in a text of any length."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pipeline_runtime.batching import Arrays, Batch, first
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import as_text, text_columns
from pipeline_runtime.modalities.text import Token, windows
from pipeline_runtime.predictors.base import Predictor
from pipeline_runtime.predictors.chances import as_distribution
from pipeline_runtime.predictors.results import Answer, tensors
from pipeline_runtime.predictors.tensors import real_tokens
from pipeline_runtime.signature import Signature

MOST_TAGS = 256


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Return each entity's type, first and last word. As in CoNLL, a stray ``I-`` starts one."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for position, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] == "-" else ("S", tag)
        if tag != "O" and is_open and prefix in "IEL" and found[-1][0] == kind:
            found[-1] = (kind, found[-1][1], position)
        elif tag != "O":
            found.append((kind, position, position))
        is_open = tag != "O" and prefix in "BI"
    return set(found)


def tag_names(model: Signature) -> Sequence[str]:
    return model.class_names or ("O", *map(str, range(1, model.class_count or 0)))


def _words(answer: Answer) -> tuple[list[tuple[int, int]], list[np.ndarray]]:
    """Return each word's span, and its first token's probabilities in the best-centred window."""
    seen: dict[int, list[tuple[Token, np.ndarray]]] = defaultdict(list)
    for sample, outputs in zip(answer.samples, answer.outputs, strict=True):
        chances = as_distribution(first(outputs)[0])
        for token in map(Token._make, sample.labels[0]["tokens"]):
            seen[token.word].append((token, chances[token.place]))
    firsts = [
        min(own, key=lambda x: (x[0].start, x[0].end, -x[0].context)) for own in seen.values()
    ]
    ends = (max(token.end for token, _ in own) for own in seen.values())
    spans = [(token.start, end) for (token, _), end in zip(firsts, ends, strict=True)]
    return spans, [chances for _, chances in firsts]


class EntityFinder(Predictor):
    def pre_process_input(self, rows: Any, tokenizer: Any, setting: Setting) -> Iterator[Any]:
        """Yield overlapping windows, each labelled with the text and its own tokens."""
        text = as_text(rows[0][text_columns(rows, setting.options)[0]])
        for inputs, tokens in windows(tokenizer, setting, text):
            yield inputs, {"text": text, "tokens": tokens}

    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        logits = first(outputs)
        if logits.ndim == 2:
            # A post-process hook has picked each token's class already.
            logits = np.eye(MOST_TAGS, dtype=np.float32)[logits.astype(int)]
        return real_tokens({"logits": logits}, batch)

    def result(self, answer: Answer) -> Any:
        if not isinstance(label := answer.samples[0].labels[0], dict):
            return tensors(answer)
        text, (spans, chances) = label["text"], _words(answer)
        names, found = tag_names(answer.model), []
        tags = [names[int(row.argmax())] for row in chances]
        for kind, head, last in sorted(entities(tags), key=lambda entity: entity[1]):
            end = spans[last][1]
            said = text[spans[head][0] : end].lstrip()
            score = float(np.max(chances[head : last + 1], axis=1).mean())
            found.append(
                {"label": kind, "score": score, "text": said, "start": end - len(said), "end": end}
            )
        return found
