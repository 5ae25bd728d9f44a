"""Several prompts of a language model in one batch, so that each step reads the weights once."""

from collections.abc import Sequence

import numpy as np

from pipeline_runtime.batching import Arrays
from pipeline_runtime.generation.generator import Draft, Generator

# Attention on a batch of prompts takes memory for each pair of a prompt's tokens.
_MOST_PROMPT_TOKENS = 4096


def generate_together(generator: Generator, samples: Sequence[Arrays]) -> list[list[int]]:
    """Return each sample's new tokens. The prompts are padded on the left."""
    if len(samples) == 1:
        return [generator.generate(samples[0])]
    prompts, rules = [sample["input_ids"][0].tolist() for sample in samples], generator.rules
    width = max(map(len, prompts))
    capacity = width + max(generator.longest(len(x)) - len(x) for x in prompts)
    # Padding counts towards the model's limits.
    limit = min(filter(None, (rules.positions, rules.short_positions, capacity)))
    if capacity > limit or width * len(samples) > _MOST_PROMPT_TOKENS:
        halves = samples[: len(samples) // 2], samples[len(samples) // 2 :]
        return [tokens for half in halves for tokens in generate_together(generator, half)]

    tokens = np.array([[x[0]] * (width - len(x)) + x for x in prompts])
    decoding = generator.begin({"input_ids": tokens}, capacity)
    drafts = [generator.draft_in(decoding, *x) for x in zip(samples, prompts, strict=True)]
    for mask, draft in zip(decoding.mask, drafts, strict=True):
        draft.padding = width - len(draft.prompt)
        mask[: draft.padding] = 0
    rows, needs_logits = [*drafts], generator.needs_logits(drafts[0])
    while not all(draft.is_complete for draft in rows):
        results = decoding.step(tokens)[:, -1] if needs_logits else decoding.choose(tokens).tolist()
        for draft, result in zip(rows, results, strict=True):
            if not draft.is_complete:
                (generator.extend if needs_logits else generator.add)(draft, result)
        # A row that has ended costs a GPU nothing, and its graph needs the batch to stay the same.
        while decoding.is_on_cpu and (row := _leaving(generator, rows)) is not None:
            if not rows[row].is_complete:
                rows[row].decoding = decoding.part(np.s_[row : row + 1])
                generator.finish(rows[row])
            if row < len(rows) - 1:
                rows[row] = rows[-1]
                decoding.move(len(rows) - 1, row)
            rows.pop()
            decoding = decoding.part(np.s_[: len(rows)]) if rows else decoding
        tokens = np.array([draft.tokens[-1:] for draft in rows])
    return [draft.written for draft in drafts]


def _leaving(generator: Generator, rows: Sequence[Draft]) -> int | None:
    """Find a row that has ended, or that gets as many tokens a step alone as the whole batch does.

    The attention operator checks guesses only for a single row.
    """
    for row, draft in enumerate(rows):
        lookup = generator.lookup(draft)
        if draft.is_complete or (lookup and lookup.tokens_a_step >= len(rows)):
            return row
    return None
