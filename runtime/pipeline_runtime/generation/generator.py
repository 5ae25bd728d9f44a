"""Generation on ONNX Runtime, for evaluation, timing and ``predict`` alike."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from zlib import crc32

import numpy as np

from pipeline_runtime.batching import MASK, Arrays, batch_size, repeat_to
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.beams import search_beams
from pipeline_runtime.generation.decoder import Decoding
from pipeline_runtime.generation.lookup import Lookup
from pipeline_runtime.generation.options import CallOptions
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
    random: np.random.Generator | None = None
    padding: int = 0
    """How many places of the cache come before its prompt."""
    written: list[int] = field(default_factory=list)
    log_chances: list[float] = field(default_factory=list)
    """The log probabilities of the new tokens, kept only if the recording may be silent."""
    is_complete: bool = False
    lookup: Lookup | None = None

    def __post_init__(self) -> None:
        self.tokens = [*self.prompt]
        self.source = _source_of(self.sample)

    def again(self, temperature: float) -> "Draft":
        """Return an empty draft of the same sample, whose tokens are sampled."""
        decoding, random = self.decoding.anew(), np.random.default_rng(round(100 * temperature))
        return Draft(self.sample, decoding, self.prompt, self.may_be_silence, temperature, random)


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
        self._options, self._repeats = CallOptions(), Counter[int]()

    def with_options(self, options: CallOptions) -> Self:
        """Return a generator for one call, which shares this one's sessions."""
        own = copy(self)
        own.rules, own._options, own._repeats = options.applied_to(self.rules), options, Counter()
        own._takes_best_logit = leave_scores_alone(own.rules)
        return own

    def generate(self, sample: Arrays) -> list[int]:
        """Return the new tokens for one sample. The last may be an end-of-sequence token."""
        return (
            self.best_beam(sample) if self.rules.num_beams > 1 else self.finish(self.draft(sample))
        )

    def stream(self, sample: Arrays) -> Iterator[list[int]]:
        """Yield the new tokens so far, whenever more of them are final."""
        rules = self.rules
        if rules.num_beams > 1 or rules.retry_temperatures or rules.timestamps or rules.silence:
            yield self.generate(sample)
            return
        draft = self.draft(sample)
        yield from ([*draft.written] for _ in self.steps(draft, shows_logits=False))

    def best_beam(self, sample: Arrays) -> list[int]:
        return deque(self.beam_steps(sample), maxlen=1)[0]

    def beam_steps(self, sample: Arrays) -> Iterator[list[int]]:
        prompt = [x for x in self.rules.start if x is not None]
        decoding = self.begin(sample, self.longest(len(prompt)), self.rules.num_beams)
        return search_beams(decoding, prompt, _source_of(sample), self.rules, self._ends)

    def begin(self, inputs: Arrays, capacity: int, beams: int = 1) -> Decoding:
        """Run the encoder, if there is one, and return an empty cache for this many tokens."""
        *encoder, decoder = self.sessions
        encoded = {ENCODED: encoder[0].run(inputs)["last_hidden_state"]} if encoder else {}
        encoded |= {ENCODER_MASK: inputs[MASK]} if encoded and MASK in inputs else {}
        limits = self.rules.short_positions, self.rules.positions
        encoded = repeat_to(encoded, beams) if beams > 1 else encoded
        return Decoding(decoder, beams * batch_size(inputs), capacity, encoded, *limits)

    def longest(self, prompt: int) -> int:
        """Return the most tokens of a prompt with its continuation, or refuse the prompt."""
        if prompt >= (longest := self.rules.longest(prompt)):
            option = "max_positions" if longest == self.rules.positions else "max_length"
            raise PipelineError(
                f"generation: the prompt has {prompt} tokens, and so leaves no room for more "
                f"within the limit of {longest}. Shorten it or, if the model can take more, run "
                f"the recipe with a larger generation.{option}."
            )
        return longest

    def draft(self, sample: Arrays, start: Sequence[int] = ()) -> Draft:
        """Return a draft that holds the sample's prompt. ``start`` replaces that of the rules."""
        rules, may_be_silence = self.rules, False
        tokens = [*(start or rules.start)] or sample["input_ids"][0].tolist()
        decoding = self.begin(sample, self.longest(len(tokens)))
        if None in tokens or rules.silence:
            logits, languages = decoding.step(np.array([tokens[:1]]))[0, -1], [*rules.languages]
            tokens = [languages[logits[languages].argmax()] if x is None else x for x in tokens]
            # The first step needs a token to read.
            decoding.length = min(1, len(tokens) - 1)
            if silence := rules.silence:
                may_be_silence = np.exp(_log_chance(logits, silence.token)) > silence.least_chance
        draft = self.draft_in(decoding, sample, [x for x in tokens if x is not None])
        draft.may_be_silence = may_be_silence
        return draft

    def draft_in(self, decoding: Decoding, sample: Arrays, prompt: list[int]) -> Draft:
        """Return an empty draft. Its noise follows from the seed and the sample, in any batch."""
        draft, seed = Draft(sample, decoding, prompt), self._options.seed
        if temperature := self._options.temperature:
            # Copies of one prompt are there to get different texts.
            self._repeats[digest := crc32(next(iter(sample.values())).tobytes())] += 1
            seeds = None if seed is None else [seed, digest, self._repeats[digest]]
            draft.temperature, draft.random = temperature, np.random.default_rng(seeds)
        return draft

    def steps(self, draft: Draft, shows_logits: bool = True) -> Iterator[np.ndarray]:
        """Add one token after another to the draft, and yield the logits that each came from.

        Without ``shows_logits`` they may be empty, since a GPU then need not hand them over.
        """
        decoding, tokens, lookup = draft.decoding, draft.tokens, self.lookup(draft)
        needs_logits = shows_logits or lookup or self.needs_logits(draft)
        while not draft.is_complete:
            new = tokens[decoding.length - draft.padding :]
            if not needs_logits:
                self.add(draft, int(decoding.choose(np.array([new]))[0]))
                yield np.zeros(0)
                continue
            guesses = lookup.guesses(self._room_to_guess(draft)) if lookup else []
            rows = decoding.step(np.array([new + guesses]), len(guesses) + 1)[0]
            decoding.length -= len(guesses)
            for logits, guess in zip(rows[-1 - len(guesses) :], [*guesses, None], strict=True):
                self.extend(draft, logits)
                goes_on = tokens[-1] == guess and not draft.is_complete
                decoding.length += goes_on
                yield logits
                if not goes_on:
                    break

    def needs_logits(self, draft: Draft) -> bool:
        return bool(draft.temperature) or not self._takes_best_logit

    def extend(self, draft: Draft, logits: np.ndarray) -> None:
        """Add the token that these logits lead to."""
        scores = logits
        if not self._takes_best_logit:
            scores = next_scores(logits, draft.tokens, len(draft.prompt), draft.source, self.rules)
        if draft.random:
            token = self._options.draw(scores, draft.temperature, draft.random)
        else:
            token = int(scores.argmax())
        if draft.may_be_silence:
            draft.log_chances.append(_log_chance(scores, token))
        self.add(draft, token)

    def add(self, draft: Draft, token: int) -> None:
        draft.tokens.append(token)
        draft.written.append(token)
        if draft.lookup:
            draft.lookup.add(token)
        is_full = len(draft.tokens) >= self.rules.longest(len(draft.prompt))
        draft.is_complete = is_full or self._ends(draft.tokens)

    def lookup(self, draft: Draft) -> Lookup | None:
        """Return the source of the draft's guesses, if it can make any."""
        if not draft.lookup and self._options.speculate and draft.decoding.can_guess:
            draft.lookup = Lookup(draft.source if self.rules.start else (), draft.tokens)
        return draft.lookup

    def _room_to_guess(self, draft: Draft) -> int:
        """No guess goes beyond the text's limit, or the length at which the cache is renewed."""
        length, short = len(draft.tokens), self.rules.short_positions or 0
        room = self.rules.longest(len(draft.prompt)) - 1 - length
        return min(room, short - length) if length <= short else room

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


def _source_of(sample: Arrays) -> list[int]:
    return sample["input_ids"][0].tolist() if "input_ids" in sample else []


def _log_chance(scores: np.ndarray, token: int) -> float:
    return float(scores[token] - np.logaddexp.reduce(scores))
