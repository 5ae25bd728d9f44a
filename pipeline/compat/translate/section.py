"""One mapping of an Olive recipe. Each key is taken, noted as idle, or refused."""

import json
from collections.abc import Callable, Iterable, Mapping
from difflib import ndiff
from typing import Any

from pipeline.compat.translate.draft import Call, Draft, local, plain
from pipeline.compat.translate.kinds import SINGLE, WORDS, is_of_kind
from pipeline.core.options import SWITCH_WORDS
from pipeline_runtime.errors import PipelineError, nearest, suggestion, summary

_LEFT_TO_OLIVE = (None, "DEFAULT_VALUE", "SEARCHABLE_VALUES")
# As Olive reads them.
_SWITCHES = SWITCH_WORDS | {"1": True, "0": False}


def slip_for(given: str, names: Iterable[str]) -> str | None:
    """The name that differs from the given one in letter case, or by one letter."""
    match = nearest(given, names)
    edits = ndiff(given.lower(), match.lower()) if match else ()
    signs = [edit[0] for edit in edits]
    return match if max(signs.count("+"), signs.count("-")) <= 1 else None


class Section:
    def __init__(self, values: Any, where: str, draft: Draft, nested: str | None = None) -> None:
        """Options may stand beside the key ``nested``, or under it."""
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
        """``kind`` is one of ``kinds.WORDS``."""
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
        """What stands for the value, whatever its letter case. ``None`` if it is left out."""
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

    def script(self, key: str = "user_script") -> Call | None:
        """The call that runs the script which this section names."""
        path, folder = self.location(key), self.location("script_dir")
        if path is None:
            return None
        if not path.is_file():
            raise self.refusal(
                key,
                f"there is no file {path}. The paths in an Olive recipe are relative to the "
                "working directory.",
            )
        return Call("script", (path,), {"script_dir": folder} if folder else {})

    def only(self, key: str, *allowed: Any) -> None:
        """For an option that can be honoured with these values alone."""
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
        """For a section whose other keys are passed on. ``keys`` are valid too."""
        self._known.update(keys)
        if error := self._slip():
            raise error

    def refusal(self, key: str, reason: str) -> PipelineError:
        """A misspelt key is named instead: it is the likely cause of whatever else is wrong."""
        return self._slip() or PipelineError(f"{self.path(key)}: {reason}")

    def _slip(self) -> PipelineError | None:
        for key in self._values:
            if key not in self._known and (meant := slip_for(key, self._known)):
                return PipelineError(f"{self.path(key)}: {_unknown(meant)}")
        return None

    def leave_out(self, key: str, what: str, instead: str = "It was left out") -> None:
        """For what only a vendor's hardware or tools can do."""
        if self.draft.provider is None:
            raise self.refusal(
                key, f"{what} is not supported. Use --provider cpu to run the recipe without it."
            )
        self.note(key, f"{what} is not supported. {instead}.")


def _unknown(meant: str | None) -> str:
    return "this option is not supported." + (f" Did you mean {meant!r}?" if meant else "")
