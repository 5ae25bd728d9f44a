"""The one exception that users see, and helpers that word it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any


class PipelineError(Exception):
    """Bad input or a missing provider. The message names the cause."""


def listing(names: Iterable[object], limit: int = 8) -> str:
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more if quoted else "none"


def nearest(name: str, choices: Iterable[str]) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(name.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest valid name, or lists them if none is near."""
    choices = sorted(choices)
    if match := nearest(name, choices):
        return f"Did you mean {match!r}?"
    return f"Valid names: {listing(choices, limit=20)}."


def summary(error: BaseException) -> str:
    """Return an error's type and first line, which is all that fits in one message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


@contextmanager
def failing_as(problem: str, kinds: Any = Exception) -> Iterator[None]:
    """Raise a library's error of these ``kinds`` as a ``PipelineError`` about ``problem``."""
    try:
        yield
    except PipelineError:
        raise
    except kinds as error:
        raise PipelineError(f"{problem}: {summary(error)}") from error


@contextmanager
def noting(sample: Callable[[], str]) -> Iterator[None]:
    """Add the name of the sample being worked on to the message of an error."""
    try:
        yield
    except PipelineError as error:
        error.args = (f"{error} ({sample()})",)
        raise


def kind_of(value: Any) -> str:
    """Describe a value, such as a hook's result, in a few words for a message."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype} of shape {list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    is_plain = value is None or isinstance(value, str | int | float)
    return f"{value!r:.40}" if is_plain else f"a {type(value).__name__}"
