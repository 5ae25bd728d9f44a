"""Greedy generation on ONNX Runtime, for evaluation, timing and ``predict`` alike."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pipeline_runtime.batching import MASK, Arrays, batch_size
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.decoder import Decoding
from pipeline_runtime.generation.rules import (
    ENCODED,
    ENCODER_MASK,
    Generation,
)
from pipeline_runtime.generation.scores import leave_scores_alone, next_scores
from pipeline_runtime.generation.speech import LOOPING_RATIO, compression_ratio, finished_segments
from pipeline_runtime.generation.text import Decode, completes_any
from pipeline_runtime.sessions.availability import require_cache
from pipeline_runtime.sessions.session import Session
from pipeline_runtime.sessions.settings import SessionSettings


@dataclass
class Draft:
    """One attempt to write the text of one sample."""

    sample: Arrays
    decoding: Decoding
    prompt: list[int]
    may_be_silence: bool = False
    temperature: float = 0
    written: list[int] = field(default_factory=list)
    log_chances: list[float] = field(default_factory=list)
    """The log probabilities of the new tokens, kept only if the recording may be silent."""
    is_complete: bool = False

    def again(self, temperature: float) -> "Draft":
        """Return an empty draft of the same sample, whose tokens are sampled."""
        decoding = self.decoding.anew()
        return Draft(self.sample, decoding, self.prompt, self.may_be_silence, temperature)


class Generator:
    def __init__(
        self,
        graphs: Mapping[str, Path],
        rules: Generation,
        settings: SessionSettings,
        decode: Decode | None = None,
        **options: Any,
    ) -> None:
        """Open the graphs, with ``options`` as those of a ``Session``.

        Stop strings and loops are found in the text, so both are ignored without ``decode``.
        """
        require_cache(settings)
        names = rules.graphs
        if missing := [name for name in names if name not in graphs]:
            raise PipelineError(f"the model lacks {missing[0]}.onnx")
        self.sessions = [Session(graphs[name], settings, **options) for name in names]
        self.rules, self._decode, self._takes_best_logit = rules, decode, leave_scores_alone(rules)

    def generate(self, sample: Arrays) -> list[int]:
        """Return the new tokens for one sample. The last may be an end-of-sequence token."""
        return self.finish(self.draft(sample))

    def begin(self, inputs: Arrays, capacity: int) -> Decoding:
        """Run the encoder, if there is one, and return an empty cache for this many tokens."""
        *encoder, decoder = self.sessions
        encoded = {ENCODED: encoder[0].run(inputs)["last_hidden_state"]} if encoder else {}
        encoded |= {ENCODER_MASK: inputs[MASK]} if encoded and MASK in inputs else {}
        limits = self.rules.short_positions, self.rules.positions
        return Decoding(decoder, batch_size(inputs), capacity, encoded, *limits)

    def draft(self, sample: Arrays, start: Sequence[int] = ()) -> Draft:
        """Return a draft that holds the sample's prompt. ``start`` replaces that of the rules."""
        rules, may_be_silence = self.rules, False
        tokens = [*(start or rules.start)] or sample["input_ids"][0].tolist()
        if len(tokens) >= (longest := rules.longest(len(tokens))):
            option = "max_positions" if longest == rules.positions else "max_length"
            raise PipelineError(
                f"generation: the prompt has {len(tokens)} tokens, and so leaves no room for more "
                f"within the limit of {longest}. Shorten it or, if the model can take more, run "
                f"the recipe with a larger generation.{option}."
            )
        decoding = self.begin(sample, longest)
        if None in tokens or rules.silence:
            logits, languages = decoding.step(np.array([tokens[:1]]))[0, -1], [*rules.languages]
            tokens = [languages[logits[languages].argmax()] if x is None else x for x in tokens]
            # The first step needs a token to read.
            decoding.length = min(1, len(tokens) - 1)
            if silence := rules.silence:
                may_be_silence = np.exp(_log_chance(logits, silence.token)) > silence.least_chance
        return Draft(sample, decoding, [x for x in tokens if x is not None], may_be_silence)

    def steps(self, draft: Draft, shows_logits: bool = True) -> Iterator[np.ndarray]:
        """Add one token after another to the draft, and yield the logits that each came from.

        Without ``shows_logits`` they may be empty, since a GPU then need not hand them over.
        """
        rules, prompt, decoding = self.rules, len(draft.prompt), draft.decoding
        source = draft.sample["input_ids"][0].tolist() if "input_ids" in draft.sample else []
        # With the same noise, two models that are nearly equal sample nearly the same text.
        random = np.random.default_rng(round(100 * draft.temperature))
        tokens = [*draft.prompt, *draft.written]
        needs_logits = shows_logits or draft.temperature or not self._takes_best_logit
        while not draft.is_complete:
            new = np.array([tokens[decoding.length :]])
            if needs_logits:
                logits = decoding.step(new)[0, -1]
                scores = next_scores(logits, tokens, prompt, source, rules)
                noise = draft.temperature and draft.temperature * random.gumbel(size=len(scores))
                token = int((scores + noise).argmax())
            else:
                logits, token = np.zeros(0), int(decoding.choose(new)[0])
            tokens.append(token)
            draft.written.append(token)
            if draft.may_be_silence:
                draft.log_chances.append(_log_chance(scores, token))
            draft.is_complete = len(tokens) >= rules.longest(prompt) or self._ends(tokens)
            yield logits

    def finish(self, draft: Draft) -> list[int]:
        """Complete the draft, and return the final tokens."""
        tokens = self._without_loops(draft)
        if not (timestamps := self.rules.timestamps):
            return tokens
        ((name, features),), result, heard = draft.sample.items(), [], 0
        while True:
            text = [token for token in tokens if token not in self.rules.eos_token_id]
            finished, frames = finished_segments(text, timestamps)
            result += finished
            if not frames or (heard := heard + frames) >= features.shape[2]:
                return result
            rest = np.pad(features[:, :, heard:], [(0, 0), (0, 0), (0, heard)])
            tokens = self._without_loops(self.draft({name: rest}, draft.prompt))

    def _ends(self, tokens: list[int]) -> bool:
        if tokens[-1] in self.rules.eos_token_id:
            return True
        strings, decode = self.rules.stop_strings, self._decode
        return bool(strings and decode and completes_any(strings, tokens, decode))

    def _without_loops(self, draft: Draft) -> list[int]:
        """Return the first attempt that does not loop, or else the one that repeats least."""
        tokens, attempts = self._completed(draft), []
        if not self._decode or not self.rules.retry_temperatures:
            return tokens
        temperatures = iter(self.rules.retry_temperatures)
        while (ratio := compression_ratio(self._decode(tokens))) > LOOPING_RATIO:
            attempts.append((ratio, tokens))
            if (temperature := next(temperatures, None)) is None:
                return min(attempts)[1]
            tokens = self._completed(draft.again(temperature))
        return tokens

    def _completed(self, draft: Draft) -> list[int]:
        deque(self.steps(draft, shows_logits=False), maxlen=0)
        silence = self.rules.silence if draft.may_be_silence else None
        is_silence = silence and np.mean(draft.log_chances) < silence.most_log_chance
        return [] if is_silence else draft.written


def _log_chance(scores: np.ndarray, token: int) -> float:
    return float(scores[token] - np.logaddexp.reduce(scores))
