"""Greedy generation on ONNX Runtime, for evaluation, timing and ``predict`` alike."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.batching import MASK, Arrays
from pipeline.core.errors import PipelineError
from pipeline.core.generation import ENCODED, ENCODER, ENCODER_MASK, MERGED_DECODER, Generation
from pipeline.runtime.availability import require_generation
from pipeline.runtime.decoder import Decoding
from pipeline.runtime.session import Session
from pipeline.runtime.settings import Settings


class Generator:
    def __init__(
        self, graphs: Mapping[str, Path], rules: Generation, settings: Settings, **options: Any
    ) -> None:
        """``options`` are those of a ``Session``."""
        require_generation(settings.target)
        names = (ENCODER, MERGED_DECODER) if rules.start else ("model",)
        if missing := [name for name in names if name not in graphs]:
            raise PipelineError(f"the model lacks {missing[0]}.onnx")
        self.sessions = [Session(graphs[name], settings, **options) for name in names]
        self.rules, self.target = rules, settings.target

    def begin(self, inputs: Arrays, capacity: int) -> Decoding:
        """Runs the encoder, if there is one."""
        *encoder, decoder = self.sessions
        encoded = {ENCODED: encoder[0].run(inputs)["last_hidden_state"]} if encoder else {}
        encoded |= {ENCODER_MASK: inputs[MASK]} if encoded and MASK in inputs else {}
        return Decoding(decoder, len(next(iter(inputs.values()))), capacity, encoded)

    def prompt(self, sample: Arrays) -> tuple[Decoding, list[int]]:
        """For one sample. The cache may hold the first of the prompt's tokens already."""
        tokens = [*self.rules.start] or sample["input_ids"][0].tolist()
        if len(tokens) >= (longest := self.rules.longest(len(tokens))):
            raise PipelineError(
                f"generation: the prompt has {len(tokens)} tokens, and so leaves no room for more "
                f"within the limit of {longest}"
            )
        decoding = self.begin(sample, longest)
        if None in tokens:
            place, languages = tokens.index(None), [*self.rules.languages]
            scores = decoding.step(np.array([tokens[:place]]))[0, -1, languages]
            tokens[place] = languages[scores.argmax()]
        return decoding, [token for token in tokens if token is not None]

    def steps(self, decoding: Decoding, prompt: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Each new token, with the logits that it was chosen from. The last may be an end."""
        rules, tokens = self.rules, list(prompt)
        while len(tokens) < rules.longest(len(prompt)):
            logits = decoding.step(np.array([tokens[decoding.length :]]))[0, -1]
            tokens.append(int(_allowed(logits, tokens, len(prompt), rules).argmax()))
            yield tokens[-1], logits
            if tokens[-1] in rules.eos_token_id:
                return

    def generate(self, sample: Arrays) -> list[int]:
        return [token for token, _ in self.steps(*self.prompt(sample))]


def _allowed(logits: np.ndarray, tokens: list[int], prompt: int, rules: Generation) -> np.ndarray:
    banned = [*rules.suppress_tokens, *(rules.begin_suppress_tokens * (len(tokens) == prompt))]
    if len(tokens) < max(rules.min_length, prompt + rules.min_new_tokens):
        banned += rules.eos_token_id
    if size := rules.no_repeat_ngram_size:
        head = tokens[len(tokens) - size + 1 :]
        ngrams = (tokens[start : start + size] for start in range(len(tokens) - size + 1))
        banned += [ngram[-1] for ngram in ngrams if ngram[:-1] == head]
    scores = logits.copy()
    if (penalty := rules.repetition_penalty) != 1:
        scores[tokens] = np.where(
            logits[tokens] < 0, logits[tokens] * penalty, logits[tokens] / penalty
        )
    scores[[token for token in banned if token < len(scores)]] = -np.inf
    return scores
