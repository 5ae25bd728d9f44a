"""One mapping of an Olive recipe. Each key is taken, noted as idle, or refused."""

import json
from collections.abc import Callable, Iterable, Mapping
from difflib import ndiff
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from pipeline.compat.translate.draft import BridgeCall, RecipeDraft, local, plain
from pipeline.core.options import SWITCH_WORDS, Count, Text
from pipeline_runtime.errors import PipelineError, nearest, suggestion, summary

_LEFT_TO_OLIVE = (None, "DEFAULT_VALUE", "SEARCHABLE_VALUES")
# As Olive reads them.
_SWITCHES = SWITCH_WORDS | {"1": True, "0": False}

# The kinds of value that Olive's options take.
Whole = Annotated[int, Field(ge=0)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Names = list[Text]
Sizes = list[Count]
Shapes = list[Annotated[Sizes, Field(min_length=1)]]
OpenShapes = list[list[int]]
Padding = Literal[True, False, "longest", "max_length", "do_not_pad"]
Truncation = Literal[True, False, "longest_first", "only_first", "only_second", "do_not_truncate"]

# Where one of these is expected, a list holds the alternatives of a search.
SINGLE: dict[Any, str] = {
    str: "text",
    bool: "true or false",
    Count: "a whole number above 0",
    Whole: "a whole number from 0 up",
    Number: "a number",
}
WORDS: dict[Any, str] = {
    **SINGLE,
    list: "a list",
    dict: "a mapping",
    str | dict: "a name or a mapping",
    dict | list: "a mapping or a list",
    Names: "a list of names",
    Sizes: "a list of sizes",
    Shapes: "a list of sizes for each input",
    OpenShapes: "a list of sizes for each input",
    Padding: "true, false, 'longest', 'max_length' or 'do_not_pad'",
    Truncation: "true, false, 'longest_first', 'only_first', 'only_second' or 'do_not_truncate'",
}

_adapter = cache(TypeAdapter)


def slip_for(given: str, names: Iterable[str]) -> str | None:
    """Return the name that differs from the given one in letter case, or by one letter."""
    match = nearest(given, names)
    edits = ndiff(given.lower(), match.lower()) if match else ()
    signs = [edit[0] for edit in edits]
    return match if max(signs.count("+"), signs.count("-")) <= 1 else None


class Section:
    def __init__(
        self, values: Any, where: str, draft: RecipeDraft, nested: str | None = None
    ) -> None:
        """Collect a mapping's options, which may stand beside the key ``nested`` or under it."""
        if not isinstance(values, Mapping | None):
            raise PipelineError(f"{where}: expected a mapping, got {values!r:.80}")
        self.where, self.draft = where, draft
        flat = {str(key): value for key, value in (values or {}).items()}
        if nested:
            under = Section(flat.pop(nested, None), self.path(nested), draft)
            for key, value in under._values.items():
                if flat.get(key) not in (None, value):
                    raise PipelineError(f"{self.path(key)}: it has another value under {nested!r}")
            flat = dict.fromkeys(under.nulls) | flat | under._values
        self._values: dict[str, Any] = {k: v for k, v in flat.items() if v not in _LEFT_TO_OLIVE}
        self.nulls: list[str] = [key for key, value in flat.items() if value is None]
        self._known = {nested} if nested else set()

    def path(self, key: str) -> str:
        return f"{self.where}.{key}".lstrip(".")

    def take(self, key: str, kind: Any = None, default: Any = None) -> Any:
        """Remove a key and return its value, checked against a ``kind`` from ``WORDS``."""
        self._known.add(key)
        if key not in self._values:
            return default
        value = self._values.pop(key)
        if kind and not isinstance(value, dict):
            value = plain(value, None)  # a recipe written in Python has tuples and paths too
        if kind in SINGLE and isinstance(value, list) and value:
            value = self.first(key, value)
        if kind is bool and isinstance(value, int | str):
            value = _SWITCHES.get(str(value).lower(), value)
        if kind and not is_of_kind(value, kind):
            raise self.refusal(key, f"expected {WORDS[kind]}, got {value!r:.80}")
        return value

    def require(self, key: str, kind: Any = None) -> Any:
        if (value := self.take(key, kind)) in (None, ""):
            raise self.refusal(key, "this field is required")
        return value

    def location(self, key: str, find: Callable[[str], Any] = local) -> Any:
        text = self.take(key, str)
        try:
            return find(text) if text else None
        except (OSError, ValueError, RuntimeError) as error:
            raise self.refusal(key, f"{text!r:.80} is no path ({summary(error):.80})") from error

    def first(self, key: str, alternatives: list[Any]) -> Any:
        if len(alternatives) > 1:
            self.note(key, "only the first alternative is used.")
        return alternatives[0]

    def choice(self, key: str, choices: Mapping[str, Any]) -> Any:
        """Return what a key's value stands for, in any letter case, or ``None`` without one."""
        if (value := self.take(key, str)) is None:
            return None
        for name, result in choices.items():
            if name.lower() == value.lower():
                return result
        raise self.refusal(key, f"{value!r} is not supported. {suggestion(value, choices)}")

    def inner(self, key: str, nested: str | None = None) -> "Section":
        return Section(self.take(key), self.path(key), self.draft, nested)

    def items(self, key: str, nested: str | None = None) -> list["Section"]:
        return [
            Section(item, f"{self.path(key)}[{index}]", self.draft, nested)
            for index, item in enumerate(self.take(key, list, []))
        ]

    def script(self, key: str = "user_script") -> BridgeCall | None:
        """Return the call that runs the script which this section names."""
        path, folder = self.location(key), self.location("script_dir")
        if path is None:
            return None
        if not path.is_file():
            raise self.refusal(
                key,
                f"there is no file {path}. The paths in an Olive recipe are relative to the "
                "working directory.",
            )
        return BridgeCall("script", (path,), {"script_dir": folder} if folder else {})

    def only(self, key: str, *allowed: Any) -> None:
        """Take an option, and refuse any value but those allowed."""
        if (value := self.take(key)) not in (None, *allowed):
            given, *choices = (json.dumps(item, default=str) for item in (value, *allowed))
            raise self.refusal(key, f"{given:.80} is not supported, only {' or '.join(choices)}")

    def note(self, key: str, text: str) -> None:
        self.draft.notes.append(f"{self.path(key)}: {text}")

    def idle(self, *keys: str) -> None:
        self.draft.idle += [key for key in keys if self.take(key) is not None]

    def says_the_same_as(self, other: "Section") -> bool:
        return self._values == other._values

    def rest(self) -> dict[str, Any]:
        rest, self._values = self._values, {}
        return rest

    def finish(self) -> None:
        for key in self._values:
            raise self.refusal(key, _unknown(nearest(key, self._known)))

    def refuse_misspelt(self, *keys: str) -> None:
        """Refuse keys that are nearly a known one or one of ``keys``. Others may be passed on."""
        self._known.update(keys)
        if error := self._slip():
            raise error

    def refusal(self, key: str, reason: str) -> PipelineError:
        """Return an error for a key, or for a misspelt one, which is then the likely cause."""
        return self._slip() or PipelineError(f"{self.path(key)}: {reason}")

    def _slip(self) -> PipelineError | None:
        for key in self._values:
            if key not in self._known and (meant := slip_for(key, self._known)):
                return PipelineError(f"{self.path(key)}: {_unknown(meant)}")
        return None

    def leave_out(self, key: str, what: str, instead: str = "It was left out") -> None:
        """Refuse what only a vendor's tools can do, or leave it out under ``--provider``."""
        if self.draft.provider is None:
            raise self.refusal(
                key, f"{what} is not supported. Use --provider cpu to run the recipe without it."
            )
        self.note(key, f"{what} is not supported. {instead}.")


def _unknown(meant: str | None) -> str:
    return "this option is not supported." + (f" Did you mean {meant!r}?" if meant else "")


def is_of_kind(value: Any, kind: Any) -> bool:
    try:
        _adapter(kind).validate_python(value, strict=True)
    except ValidationError:
        return False
    return True
