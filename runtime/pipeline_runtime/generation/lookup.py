"""Guessing the next tokens from where the last few have stood before, as prompt lookup does.

One call of the model checks all the guesses, and each adds a share to that call's time. So a guess
is made only while the chance that it and all before it are right exceeds that share. The chances
are counted on the text itself, also for guesses that were not made, so guessing stops where it does
not pay and starts again where it does. Nothing is timed, so a prompt always takes the same steps.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

_LONGEST_KEY = 3
# The chance that a match goes on, by its length. Longer ones count as the last.
_USUAL_CHANCES = (0.2, 0.4, 0.55, 0.65, 0.75, 0.75, 0.85)
_WEIGHT_OF_USUAL = 4
_LEAST_CHANCE = 0.25
_MOST_GUESSES = 15
_BOUNDARY = -1


class Lookup:
    def __init__(self, source: Sequence[int], prompt: Sequence[int]) -> None:
        """``source`` holds the tokens of an encoder's text, if there is one."""
        self._tokens: list[int] = []
        self._ends: dict[tuple[int, ...], int] = {}
        """Where each run of a few tokens last ended."""
        self._next, self._matched = 0, 0
        self._tries = [_WEIGHT_OF_USUAL] * len(_USUAL_CHANCES)
        self._hits = [_WEIGHT_OF_USUAL * chance for chance in _USUAL_CHANCES]
        for token in (*source, _BOUNDARY, *prompt):
            self._append(token)

    def add(self, token: int) -> None:
        """Note a token that the model has chosen."""
        if self._matched:
            self._tries[kind := _kind(self._matched)] += 1
            self._hits[kind] += self._tokens[self._next] == token
        self._append(token)

    def guesses(self, most: int) -> list[int]:
        return [token for token, _ in islice(self._likely(), max(most, 0))]

    @property
    def tokens_a_step(self) -> float:
        """How many tokens the next step is expected to give, with its guesses."""
        return 1 + sum(chance for _, chance in self._likely())

    def _likely(self) -> Iterator[tuple[int, float]]:
        """Yield each guess that pays, with the chance that it and all before it are right."""
        following, chance = self._tokens[self._next : self._next + _MOST_GUESSES], 1.0
        for matched, token in enumerate(following if self._matched else (), self._matched):
            chance *= self._hits[_kind(matched)] / self._tries[_kind(matched)]
            if chance < _LEAST_CHANCE or token == _BOUNDARY:
                return
            yield token, chance

    def _append(self, token: int) -> None:
        goes_on = self._matched and self._tokens[self._next] == token
        self._next, self._matched = (self._next + 1, self._matched + 1) if goes_on else (0, 0)
        self._tokens.append(token)
        for length in range(1, min(_LONGEST_KEY, len(self._tokens)) + 1):
            key = tuple(self._tokens[-length:])
            if length > self._matched and key in self._ends:
                self._next, self._matched = self._ends[key], length
            self._ends[key] = len(self._tokens)


def _kind(matched: int) -> int:
    return min(matched, len(_USUAL_CHANCES)) - 1
