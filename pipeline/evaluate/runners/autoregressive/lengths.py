"""Comparing a generating model with fp32 on long prompts and at late positions.

Evaluation samples are short beside what ``predict`` accepts, so longer texts are made by joining
them. Lengths are halved from the longest downwards. All of them together then cost a few times as
much as the longest one, however many samples there are. Each place is measured by itself, so that
the sound ones cannot hide one that is wrong.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.core.fingerprint import code_digest
from pipeline.data.batches import Data
from pipeline.data.store import Store, write_batches
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.output_error import without_row_offsets
from pipeline.evaluate.outputs import session_outputs
from pipeline.evaluate.runners.autoregressive.stepping import fp32_tokens, generator_of, samples_of
from pipeline.evaluate.runners.base import LengthError
from pipeline.sessions import Settings
from pipeline_runtime.batching import MASK, Arrays, Batch
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.generator import Generator
from pipeline_runtime.generation.rules import Generation

_SHORTEST = 16
# A short prompt is tried with several texts, until they have this many tokens in all.
_TOKENS_PER_LENGTH, _MOST_PROMPTS = 1024, 8
_STEPS_AFTER_PROMPT, _STEPS_AFTER_SOURCE = 8, 16
# Between one length and the next, decoding stops this often to take a few single steps.
_STOPS, _STEPS_AT_STOP = 8, 2
_LONGEST_TARGET = 1024
# Beyond this, two prompts that differ by a few tokens would cost more than they show.
_TRIED_TWICE = 2048
_MOST_SAMPLES = 512
_TOKENS, _ENDS = "decoder tokens", "call ends"
_FULL_WINDOW = "a recording that fills the window"


def compare_lengths(
    scorer: Scorer, export: Artifact, final: Artifact, settings: Settings, cache: Cache
) -> list[LengthError]:
    """Run the export, and the final model under these settings, on the same long texts."""
    rules, usual = scorer.model.generation, Settings.suiting(threads=settings.threads)
    assert rules

    def build(folder: Path) -> None:
        every = (sample for batch in scorer.data for sample in samples_of(batch.arrays))
        samples = [*islice(every, _MOST_SAMPLES if MASK in scorer.model.names else _MOST_PROMPTS)]
        if rules.start:
            guide = fp32_tokens(export, scorer, settings, cache)
            write_batches(folder, _for_encoder_decoder(samples, [*guide.values()], rules))
        else:
            write_batches(folder, _for_language_model(samples, rules))

    key = [export.key, scorer.data.fingerprint, repr(rules), code_digest()]
    texts = Store(cache.entry("lengths", key, build, quiet=True))
    long = replace(scorer, data=Data(texts, maker="the long texts"))

    def logits(artifact: Artifact, own: Settings) -> Iterator[np.ndarray]:
        def start() -> _Calls:
            return _Calls(generator_of(artifact, rules, own), may_fail=artifact is not export)

        outputs = session_outputs(artifact, long, own, cache, start)
        return (batch.arrays["logits"][0] for batch in outputs)

    found = defaultdict(list)
    both = logits(export, usual), logits(final, settings)
    for names, expected, actual in zip(texts.labels, *both, strict=True):
        for name, *rows in zip(names, expected, actual, strict=True):
            found[name].append(_distance(*rows))
    return [LengthError(name, len(x), *np.mean(x, axis=0).tolist()) for name, x in found.items()]


@dataclass(frozen=True)
class _Calls:
    """Feeds one text through the cache in several calls, and keeps the last logits of each."""

    generator: Generator
    may_fail: bool

    def run(self, inputs: Arrays) -> Arrays:
        source = dict(inputs)
        tokens, (ends,), rows = source.pop(_TOKENS), source.pop(_ENDS), []
        try:
            decoding = self.generator.begin(source or {"input_ids": tokens}, tokens.shape[1])
            for end in ends:
                rows.append(decoding.step(tokens[:, decoding.length : end])[0, -1].copy())
        except PipelineError as error:
            if not self.may_fail:
                raise PipelineError(
                    f"{error}. To judge and accept only shorter texts, set generation.max_positions"
                ) from error
            rows += [np.full_like(rows[0] if rows else [0.0], np.nan)] * (len(ends) - len(rows))
        return {"logits": np.stack(rows)[np.newaxis]}


def _distance(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float]:
    """Return the error and the KL of one token's logits."""
    # A model may rule some tokens out, with minus infinity or a number that stands for it.
    is_open = expected > -1e8
    if actual.shape != expected.shape or not np.isfinite(actual[is_open]).all():
        return np.nan, np.nan
    before, after = (x[is_open].astype(np.float64) for x in (expected, actual))
    size, change = (float(np.linalg.norm(without_row_offsets(x))) for x in (before, after - before))
    log_p, log_q = log_softmax(before), log_softmax(after)
    return change / max(size, 1e-30), float(np.exp(log_p) @ (log_p - log_q))


def _lengths(longest: int) -> list[int]:
    """Return the longest length and its halves. Each is rounded up past any power of two."""
    halves = (longest // 2**power + 1 for power in range(1, longest.bit_length()))
    return [longest, *(length for length in halves if length > _SHORTEST)]


def _text(source: Arrays, tokens: np.ndarray, calls: Sequence[tuple[int, str]]) -> Batch:
    """Return a text as a batch of calls, each with its final cache length and its place."""
    ends, places = zip(*calls, strict=True)
    return Batch(source | {_TOKENS: tokens[None, : ends[-1]], _ENDS: np.array([ends])}, [[*places]])


def _joined(texts: Sequence[Sequence[int]], first: int, length: int) -> np.ndarray:
    """Join the texts from this one on, as often as it takes to have this many tokens."""
    first %= len(texts)
    return np.resize(np.concatenate([*texts[first:], *texts[:first]]), length).astype(np.int64)


def _shared(texts: Sequence[Sequence[int]]) -> int:
    """Count the tokens that all texts start with, such as a prompt. Some of each text is left."""
    columns = islice(zip(*texts, strict=False), (min(map(len, texts)) - 1) // 2)
    return sum(np.cumprod([len(set(column)) == 1 for column in columns]).astype(int))


def _long_texts(samples: Sequence[Arrays], length: int) -> Iterator[np.ndarray]:
    """Yield a few texts of this length, which open and close with the tokens that all do."""
    texts = [sample["input_ids"][0].tolist() for sample in samples]
    opening, closing = _shared(texts), _shared([text[::-1] for text in texts])
    bodies = [text[opening : len(text) - closing] for text in texts]
    for first in range(int(np.clip(_TOKENS_PER_LENGTH // length, 1, _MOST_PROMPTS))):
        body = _joined(bodies, first, max(length - opening - closing, 0))
        ending = texts[0][len(texts[0]) - closing :]
        yield np.array([*texts[0][:opening], *body, *ending][:length])


def _late_positions(source: Arrays, tokens: np.ndarray, start: int, note: str = "") -> Batch:
    """Go through a whole text in strides, and decode a few tokens one by one after each."""
    calls: dict[int, str] = {}
    edges = [start, *(edge for edge in reversed(_lengths(len(tokens))) if edge > start)]
    for low, high in pairwise(edges):
        for stop in np.linspace(low, high, _STOPS + 1)[1:].round().astype(int).tolist():
            ends = range(max(stop - _STEPS_AT_STOP, low + 1), stop + 1)
            calls |= dict.fromkeys(ends, f"positions {low + 1} to {high}{note}")
    return _text(source, tokens, sorted(calls.items()))


def _for_language_model(samples: Sequence[Arrays], rules: Generation) -> Iterator[Batch]:
    assert rules.positions
    # The longest prompt leaves room for one token, which says little about the cache that it left.
    longest, *others = _lengths(rules.positions - 1)
    roomy = max(rules.positions - _STEPS_AFTER_PROMPT, 1)
    for length in sorted({*others, roomy, longest if longest <= _TRIED_TWICE else roomy}):
        total = min(length + _STEPS_AFTER_PROMPT, rules.positions)
        calls = [(length, f"prompts of {length} tokens")]
        calls += [
            (n + 1, f"what follows a prompt of {length} tokens") for n in range(length, total)
        ]
        yield from (_text({}, tokens, calls) for tokens in _long_texts(samples, total))
    yield _late_positions({}, next(_long_texts(samples, rules.positions)), 0)


def _for_encoder_decoder(
    samples: Sequence[Arrays], results: Sequence[list[int]], rules: Generation
) -> Iterator[Batch]:
    """Yield long texts for an encoder-decoder, whose decoder gets what fp32 wrote, joined."""
    assert rules.positions
    start = [rules.languages[0] if token is None else token for token in rules.start]
    start += [] if rules.forced_bos_token_id is None else [rules.forced_bos_token_id]
    skipped = len(start) - len(rules.start)
    bodies = [[x for x in own[skipped:] if x not in rules.eos_token_id] or own for own in results]

    def target(first: int, length: int) -> np.ndarray:
        return np.r_[start, _joined(bodies, first, length)][:length]

    ends = range(len(rules.start), min(len(start) + _STEPS_AFTER_SOURCE, rules.positions) + 1)
    long = dict(_long_sources(samples, rules))
    for place, sources in long.items():
        for first, source in enumerate(sources):
            yield _text(source, target(first, ends[-1]), [(end, place) for end in ends])
    longest = max(rules.longest(len(rules.start)), min(rules.positions, _LONGEST_TARGET))
    tokens = target(0, longest)
    # Only long speech has a long transcript. After a short clip, the decoder would search silence.
    if _FULL_WINDOW not in long:
        yield _late_positions(samples[0], tokens, len(rules.start))
    for place, sources in islice(long.items(), 1):
        yield _late_positions(sources[0], tokens, len(rules.start), f" with {place}")


def _long_sources(
    samples: Sequence[Arrays], rules: Generation
) -> Iterator[tuple[str, list[Arrays]]]:
    """Yield the name of each place with its sources. The longest come first."""
    if "input_ids" in samples[0] and rules.source_length:
        for length in _lengths(rules.source_length):
            texts = (tokens[np.newaxis] for tokens in _long_texts(samples, length))
            inputs = ({"input_ids": ids, MASK: np.ones_like(ids)} for ids in texts)
            sources = [{name: both[name] for name in samples[0]} for both in inputs]
            yield f"sources of {length} tokens", sources
    elif len(samples[0]) == 1 and (features := next(iter(samples[0].values()))).ndim == 3:
        # Whisper's features always fill its window. The frames of the padding equal the last one.
        ((name, _),), frames = samples[0].items(), features.shape[2]
        if all(sample[name].shape == features.shape for sample in samples):
            each = (sample[name][0].T for sample in samples)
            sound = np.concatenate([x[(x != x[-1]).any(axis=1)] for x in each])
            full = np.resize(sound, (frames, features.shape[1])).T[np.newaxis]
            yield _FULL_WINDOW, [{name: np.ascontiguousarray(full)}]
