"""Beam search, which finds the text that transformers' does."""

from collections.abc import Callable, Iterator

import numpy as np

from pipeline_runtime.generation.decoder import Decoding
from pipeline_runtime.generation.rules import Generation
from pipeline_runtime.generation.scores import next_scores


def search_beams(
    decoding: Decoding,
    prompt: list[int],
    source: list[int],
    rules: Generation,
    ends: Callable[[list[int]], bool],
) -> Iterator[list[int]]:
    """Yield, after each step, the new tokens of the best text that has ended so far.

    ``decoding`` has a row for each beam, and ``ends`` tells whether a text stops at its last token.
    """
    count, longest = rules.num_beams, rules.longest(len(prompt))
    beams, totals = [prompt] * count, np.r_[0, np.full(count - 1, -np.inf)].astype(np.float32)
    finished: list[tuple[float, list[int]]] = []
    while True:
        logits = decoding.step(np.array([beam[decoding.length :] for beam in beams]))[:, -1]
        logits = logits - logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        pairs = zip(logits, beams, strict=True)
        scores = np.stack([next_scores(x, beam, len(prompt), source, rules) for x, beam in pairs])
        scores += totals[:, np.newaxis]
        written, going = len(beams[0]) + 1 - len(prompt), list[tuple[int, int]]()
        # Enough to go on, even if every beam can end in every way.
        candidates = _best(scores, count * (1 + max(len(rules.eos_token_id), 1)))
        for rank, (row, token) in enumerate(candidates):
            text = [*beams[row], token]
            if len(text) < longest and not ends(text):
                going.append((row, token))
            elif rank < count:
                finished.append((scores[row, token] / written**rules.length_penalty, text))
        finished = sorted(finished, key=lambda pair: -pair[0])[:count]
        yield finished[0][1][len(prompt) :] if finished else []
        if not going:
            return
        totals = np.full(count, -np.inf, np.float32)
        totals[: len(going)] = [scores[place] for place in going[:count]]
        if len(finished) == count:
            is_hopeful = rules.early_stopping == "never" and rules.length_penalty > 0
            length = longest - len(prompt) if is_hopeful else written
            best = totals[0] / length**rules.length_penalty
            if rules.early_stopping is True or not best > finished[-1][0]:
                return
        going = (going * count)[:count]
        beams = [[*beams[row], token] for row, token in going]
        decoding.reorder([row for row, _ in going])


def _best(scores: np.ndarray, count: int) -> list[tuple[int, int]]:
    """Return the rows and columns of the highest scores, the highest first."""
    flat = scores.ravel()
    places = np.argpartition(flat, -min(count, len(flat)))[-count:]
    places = places[np.argsort(-flat[places], kind="stable")]
    return [divmod(int(place), scores.shape[1]) for place in places]
