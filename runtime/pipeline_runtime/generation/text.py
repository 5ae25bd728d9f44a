"""The text of generated tokens, which depends on the tokens before them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

# A character may be spread over this many tokens, one for each of its bytes.
_LONGEST_CHARACTER = 4


class Decode(Protocol):
    def __call__(self, tokens: Sequence[int], is_raw: bool = False) -> str:
        """Return the text of the tokens. A raw text keeps its special tokens and all its spaces."""


def continuation(before: str, whole: str) -> str:
    """Return what a text has gained, with any space that a tokenizer drops at a text's start."""
    changes = (i for i, (a, b) in enumerate(zip(before, whole, strict=False)) if a != b)
    return whole[next(changes, len(before)) :]


def completes_any(strings: Sequence[str], tokens: Sequence[int], decode: Decode) -> bool:
    """Tell whether one of the strings ends within the last token."""
    recent = tokens[-_LONGEST_CHARACTER * (max(map(len, strings)) + 1) :]
    whole = decode(recent, is_raw=True)
    old = len(whole) - len(continuation(decode(recent[:-1], is_raw=True), whole))
    return any(string in whole[max(old - len(string) + 1, 0) :] for string in strings)


def pieces(texts: Iterable[str], unsettled: int) -> Iterator[str]:
    """Yield what each form of a growing text adds, so that the pieces join to the last one.

    A later token may complete a character, or change the last ``unsettled`` characters.
    """
    sent = text = ""
    for text in texts:
        settled = text[: max(len(text.rstrip("\ufffd")) - unsettled, 0)]
        if len(settled) > len(sent) and settled.startswith(sent):
            yield settled[len(sent) :]
            sent = settled
    if rest := continuation(sent, text):
        yield rest
