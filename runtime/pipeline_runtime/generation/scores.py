"""Turning a step's logits into the scores that the next token is chosen by.

The rules act in the order of transformers' logits processors, because some do not commute: a
penalty scales a bias, and a forced token overrules a ban.
"""

from collections.abc import Sequence

import numpy as np

from pipeline_runtime.generation.rules import Generation
from pipeline_runtime.generation.speech import keep_timestamps_in_order

# The rules that say where a text starts and ends. Any other may change a score.
_LIMITS = {
    *("start", "languages", "source_length", "source_language", "positions", "short_positions"),
    *("eos_token_id", "stop_strings", "max_new_tokens", "max_length", "retry_temperatures"),
    *("num_beams", "length_penalty", "early_stopping"),
}


def leave_scores_alone(rules: Generation) -> bool:
    """Tell whether the rules always take the token with the best logit."""
    usual = vars(Generation())
    return all(name in _LIMITS or value == usual[name] for name, value in vars(rules).items())


def next_scores(
    logits: np.ndarray, tokens: list[int], prompt: int, source: list[int], rules: Generation
) -> np.ndarray:
    """Apply the rules to the logits that follow ``tokens``, whose first ``prompt`` were given.

    ``source`` holds the tokens of the encoder's text, or those of a language model's prompt.
    """
    scores, written = logits.copy(), len(tokens) - prompt
    for sequence, bias in dict(rules.sequence_bias).items():
        if _would_complete(sequence, tokens):
            scores[_known(sequence[-1:], scores)] += bias
    _penalize(scores, source, 1 / rules.encoder_repetition_penalty)
    _penalize(scores, tokens, rules.repetition_penalty)
    scores[_known(_banned(tokens, written, source, rules), scores)] = -np.inf
    if len(tokens) == 1 and rules.forced_bos_token_id is not None:
        _force(scores, [rules.forced_bos_token_id])
    if rules.forced_eos_token_id and len(tokens) == rules.longest(prompt) - 1:
        _force(scores, rules.forced_eos_token_id)
    if rules.remove_invalid_values:
        scores = np.nan_to_num(scores)
    if rules.exponential_decay_length_penalty:
        start, factor = rules.exponential_decay_length_penalty
        ends = [end for end in _known(rules.eos_token_id, scores) if np.isfinite(scores[end])]
        with np.errstate(over="ignore"):
            scores[ends] += np.abs(scores[ends]) * (np.power(factor, max(written - start, 0)) - 1)
    scores[_known(rules.suppress_tokens, scores)] = -np.inf
    # The text begins after a forced first token.
    if written == int(prompt == 1 and rules.forced_bos_token_id is not None):
        scores[_known(rules.begin_suppress_tokens, scores)] = -np.inf
    if rules.timestamps:
        keep_timestamps_in_order(scores, tokens[prompt:], rules.timestamps, rules.eos_token_id[0])
    return scores


def _known(tokens: Sequence[int], scores: np.ndarray) -> list[int]:
    """Leave out the tokens that a config names and that the vocabulary lacks."""
    return [token for token in tokens if 0 <= token < len(scores)]


def _would_complete(sequence: Sequence[int], tokens: list[int]) -> bool:
    """Tell whether ``tokens`` end with all of the sequence but its last token."""
    *head, _ = sequence
    return not head or tokens[-len(head) :] == head


def _penalize(scores: np.ndarray, tokens: list[int], penalty: float) -> None:
    if penalty != 1:
        own = scores[known := _known(tokens, scores)]
        scores[known] = np.where(own < 0, own * penalty, own / penalty)


def _banned(tokens: list[int], written: int, source: list[int], rules: Generation) -> list[int]:
    sequences = [x for x in rules.bad_words_ids if len(x) > 1 or x[0] not in rules.eos_token_id]
    for text, size in (
        (tokens, rules.no_repeat_ngram_size),
        (source, rules.encoder_no_repeat_ngram_size),
    ):
        sequences += zip(*(text[start:] for start in range(size)), strict=False)
    banned = [sequence[-1] for sequence in sequences if _would_complete(sequence, tokens)]
    if len(tokens) < rules.min_length or written < rules.min_new_tokens:
        banned += rules.eos_token_id
    return banned


def _force(scores: np.ndarray, tokens: Sequence[int]) -> None:
    scores[:] = -np.inf
    scores[_known(tokens, scores)] = 0
