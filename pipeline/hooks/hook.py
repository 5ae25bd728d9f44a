"""A hook, and how it is called."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeline.hooks.faults import UserCodeError, fault, place, user_code
from pipeline_runtime.errors import PipelineError, kind_of

Function = Callable[..., Any]

# Hooks written as kwargs.get("size", 256) would otherwise cut the data short.
_ALSO_GIVEN_TO_KWARGS = {"size", "batch_size"}


@dataclass(frozen=True)
class Hook:
    """A function bound to the options that the recipe gave it."""

    name: str
    function: Function
    options: Mapping[str, Any] = field(default_factory=dict)
    fingerprint: str = ""
    identity: str = ""
    """Like the fingerprint, but the same in any folder."""

    @cached_property
    def place(self) -> str | None:
        """Return the file and line of the hook's ``def``, or ``None`` for a built-in hook."""
        return place(self.function)

    @property
    def title(self) -> str:
        """Name the hook for messages. A default hook is named after its recipe field."""
        is_default = self.name.startswith("data.") and not self.place
        return self.name if is_default else f"hook {self.name!r}"

    def __str__(self) -> str:
        return f"{self.title} at {self.place}" if self.place else self.title

    @property
    def runs_model(self) -> bool:
        """Tell whether a metric hook takes the model's path instead of its predictions."""
        return False

    def asks_for(self, name: str) -> bool:
        parameters = inspect.signature(self.function).parameters
        if name == "scores":
            # A metric hook is free to give its predictions that name.
            return name in list(parameters)[2:]
        return name in parameters or (name in _ALSO_GIVEN_TO_KWARGS and has_kwargs(parameters))

    def __call__(self, *arguments: Any, **offered: Any) -> Any:
        wanted = {name: value for name, value in offered.items() if self.asks_for(name)}
        with self.locating_errors():
            return self.function(*arguments, **{**wanted, **self.options})

    def items(self, result: Any) -> Iterator[Any]:
        """Yield what the hook returned or yields, one item at a time."""
        is_iterable = hasattr(result, "__iter__")
        if isinstance(result, str) or not (is_iterable or hasattr(result, "__getitem__")):
            raise self.returned(result, "(inputs dict, label) pairs, returned or yielded")
        with self.locating_errors():
            if is_iterable or not hasattr(result, "__len__"):
                yield from result
            else:
                yield from (result[index] for index in range(len(result)))

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Report whatever is raised in the block as this hook's fault."""
        try:
            with user_code(self.title, self.function):
                yield
        except PipelineError as error:
            if isinstance(error, UserCodeError) or not self.place:
                raise
            raise fault(self.title, place(self.function, error), str(error)) from error

    def fault(self, problem: str) -> PipelineError:
        return fault(self.title, self.place, problem)

    def returned(self, result: Any, expected: str) -> PipelineError:
        return self.fault(f"expected {expected}, but got {kind_of(result)}")


def has_kwargs(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
