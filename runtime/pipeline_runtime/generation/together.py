"""Several prompts of a language model in one batch, so that each step reads the weights once."""

from collections.abc import Sequence

import numpy as np

from pipeline_runtime.batching import Arrays
from pipeline_runtime.generation.generator import Generator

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
    rows = drafts = [generator.draft_in(decoding, *x) for x in zip(samples, prompts, strict=True)]
    for row, draft in enumerate(drafts):
        draft.padding = width - len(draft.prompt)
        decoding.mask[row, : draft.padding] = 0
    needs_logits = generator.needs_logits(drafts[0])
    while len(rows) > 1:
        results = decoding.step(tokens)[:, -1] if needs_logits else decoding.choose(tokens).tolist()
        for draft, result in zip(rows, results, strict=True):
            if not draft.is_complete:
                (generator.extend if needs_logits else generator.add)(draft, result)
        if not (going := [row for row, draft in enumerate(rows) if not draft.is_complete]):
            break
        # A row that has ended costs a GPU nothing, and its graph needs the batch to stay the same.
        if len(going) < len(rows) and decoding.is_on_cpu:
            decoding.keep_only(going)
            rows = [rows[row] for row in going]
        tokens = np.array([draft.tokens[-1:] for draft in rows])
    # The last one goes on alone, and so can guess.
    return [generator.finish(draft) for draft in drafts]
