"""Evaluating a generating model, token by token through its cache.

Two models' next tokens can be compared only after the same earlier ones: a text's own, or those
that fp32 generates. All logits would take gigabytes, so those of a few positions are kept.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.data.store import Store, arrays_digest
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.outputs import session_outputs
from pipeline.sessions import Settings
from pipeline.tasks.generative import CHOICES, LOG_CHANCES, TEXT, TOKENS, as_rows
from pipeline_runtime.batching import MASK, Arrays, batch_size, sample_at, unpadded
from pipeline_runtime.generation.generator import Generator
from pipeline_runtime.generation.rules import Generation
from pipeline_runtime.generation.text import Decode

_KEPT_OF_TEXT, _KEPT_OF_RESULT = 16, 4
_PROMPT_TOKENS = 32


def _spread(length: int, count: int) -> np.ndarray:
    return ((np.arange(count) + 0.5) * length / count).astype(int)


def samples_of(inputs: Arrays) -> Iterator[Arrays]:
    return (unpadded(sample_at(inputs, index)) for index in range(batch_size(inputs)))


@dataclass(frozen=True)
class TextReading:
    """A language model reads texts side by side. They are padded on the right."""

    generator: Generator

    def run(self, inputs: Arrays) -> Arrays:
        samples = [sample["input_ids"][0] for sample in samples_of(inputs)]
        ids, counts = np.nan_to_num(as_rows(samples)).astype(int), [len(x) - 1 for x in samples]
        places = np.stack([_spread(count, _KEPT_OF_TEXT) for count in counts])
        # The first that is kept follows a whole prompt, which other kernels compute.
        prompt = min(_PROMPT_TOKENS, *counts) or 1
        first = self.generator.begin(inputs, prompt).step(ids[:, :prompt])
        kept, rows, choices, chances = first.repeat(_KEPT_OF_TEXT, 1), range(len(ids)), [], []
        places[:, 0], is_broken = -1, np.zeros(len(ids), bool)
        decoding = self.generator.begin(inputs, ids.shape[1])
        for place in range(ids.shape[1] - 1):
            logits = decoding.step(ids[:, place : place + 1])[:, -1]
            kept[places == place] = logits[np.nonzero(places == place)[0]]
            choices.append(logits.argmax(axis=1))
            chances.append(log_softmax(logits, axis=1)[rows, ids[:, place + 1]])
            is_broken |= np.isnan(chances[-1]) & np.less(place, counts)
        kept[is_broken, -1] = np.nan

        def real(columns: list[np.ndarray]) -> np.ndarray:
            table = np.nan_to_num(columns, nan=-np.inf).T
            return as_rows(row[:count] for row, count in zip(table, counts, strict=True))

        return {"logits": kept, CHOICES: real(choices), LOG_CHANCES: real(chances)}


@dataclass(frozen=True)
class TextWriting:
    """An encoder-decoder generates for one sample after another."""

    generator: Generator
    decode: Decode
    guide: Mapping[str, list[int]]
    """fp32's tokens under each sample's digest. Empty for fp32 itself."""

    def run(self, inputs: Arrays) -> Arrays:
        results = map(self._written, samples_of(inputs))
        logits, choices, tokens, texts = zip(*results, strict=True)
        others = {CHOICES: as_rows(choices), TOKENS: as_rows(tokens), TEXT: np.array(texts, str)}
        return {"logits": np.stack(logits), **others}

    def _written(self, sample: Arrays) -> tuple[np.ndarray, np.ndarray, list[int], str]:
        """Return the greedy attempt's logits, choices and tokens, and then the final text."""
        generator = self.generator
        rows, has_beams = (
            [*generator.steps(draft := generator.draft(sample))],
            generator.rules.num_beams > 1,
        )
        text = self.decode(generator.best_beam(sample) if has_beams else generator.finish(draft))
        decoding, prompt, own = draft.decoding, draft.prompt, draft.written
        is_finite = all(np.isfinite(row.max()) for row in rows)
        if (given := self.guide.get(arrays_digest(sample), own)) != own:
            shared = next(i for i, (a, b) in enumerate(zip(own, given, strict=False)) if a != b)
            decoding.length, rows = len(prompt) + shared, rows[: shared + 1]
            if rest := given[shared:-1]:
                rows += [*decoding.step(np.array([rest]))[0]]
        logits = np.stack(rows)
        kept = logits[_spread(len(logits), _KEPT_OF_RESULT)]
        kept[-1] = kept[-1] if is_finite else np.nan
        return kept, logits.argmax(axis=1), own, text


def generator_of(
    artifact: Artifact, rules: Generation, settings: Settings, decode: Decode | None = None
) -> Generator:
    """Open a stage for its outputs. A large one in float32 runs block by block on the CPU."""
    options: dict[str, Any] = {}
    if artifact.is_large and artifact.precision == "fp32" and settings.target.is_default:
        from pipeline.graph.stages import Stages

        options["engine"] = Stages
    return Generator(artifact.graphs, rules, settings.with_backend, decode, **options)


def fp32_tokens(
    export: Artifact, scorer: Scorer, settings: Settings, cache: Cache
) -> dict[str, list[int]]:
    """Return what fp32 generates for each sample, under the sample's digest."""
    outputs = generated_outputs(export, scorer, Settings.suiting(threads=settings.threads), cache)
    return {
        arrays_digest(sample): row[~np.isnan(row)].astype(int).tolist()
        for batch, result in zip(scorer.data, outputs, strict=True)
        for sample, row in zip(samples_of(batch.arrays), result.arrays[TOKENS], strict=True)
    }


def decoder_inputs(generator: Generator, sample: Arrays) -> Arrays:
    """Return one step that covers all of a text, or of what the model generates for the sample."""
    if not generator.rules.start:
        return generator.begin(sample, sample[MASK].shape[1]).inputs(sample["input_ids"])
    draft = generator.draft(sample)
    generator.finish(draft)
    return draft.decoding.anew().inputs(np.array([[*draft.prompt, *draft.written[:-1]]]))


def generated_outputs(
    artifact: Artifact, scorer: Scorer, settings: Settings, cache: Cache
) -> Store:
    rules, decode = scorer.model.generation, scorer.decode
    assert rules and decode

    def start() -> TextReading | TextWriting:
        guide = (
            fp32_tokens(artifact.export, scorer, settings, cache)
            if rules.start and artifact.export
            else {}
        )
        generator = generator_of(artifact, rules, settings, decode)
        return TextWriting(generator, decode, guide) if rules.start else TextReading(generator)

    return session_outputs(artifact, scorer, settings, cache, start)
