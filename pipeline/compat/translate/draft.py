"""The native recipe as it is being put together, with its script and its notes."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_HEADING = '''"""Connects a recipe translated from Olive's format with the code that it names."""

from pathlib import Path

from pipeline.compat import bridge

HERE = Path(__file__).parent

'''


@dataclass(frozen=True)
class BridgeCall:
    """A call of one of the functions in ``bridge``."""

    function: str
    arguments: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class RecipeDraft:
    provider: str | None
    """The one that replaces the recipe's target, which lets a vendor's parts be left out."""
    recipe: dict[str, Any] = field(default_factory=dict)
    calls: list[BridgeCall] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    idle: list[str] = field(default_factory=list)
    """Options that steer something which does not exist here."""

    def section(self, name: str) -> dict[str, Any]:
        return self.recipe.setdefault(name, {})

    def call(self, function: str, *arguments: Any, **options: Any) -> None:
        call = BridgeCall(function, arguments, {k: v for k, v in options.items() if v})
        if call not in self.calls:
            self.calls.append(call)

    def use_built_in_hooks(self) -> None:
        # First, so that a script's hook of the same name wins.
        if BridgeCall("built_in_hooks") not in self.calls:
            self.calls.insert(0, BridgeCall("built_in_hooks"))

    def all_notes(self) -> list[str]:
        names = ", ".join(dict.fromkeys(self.idle))
        idle = [f"These Olive options have no effect here: {names}."] if names else []
        return [*dict.fromkeys(self.notes), *idle]

    def plain_recipe(self, folder: Path | None) -> dict[str, Any]:
        """Return the recipe with paths relative to ``folder``, or absolute without one."""
        script = {"user_script": self._only_script} if self._only_script else {}
        return plain({**self.recipe, **script}, folder)

    def script_text(self, folder: Path | None) -> str | None:
        if not self.calls or self._only_script:
            return None
        return _HEADING + "".join(f"{_code(call, folder)}\n" for call in self.calls)

    @property
    def _only_script(self) -> Path | None:
        """Return the user's script if running it is the only call, so that no bridge is needed."""
        if [(call.function, call.options) for call in self.calls] == [("script", {})]:
            return self.calls[0].arguments[0]
        return None


def local(path: str) -> Path:
    return Path(path).expanduser().resolve()


def local_or_name(text: str) -> Path | str:
    """Return a text as a path if it is or looks like one, and otherwise as a hub id."""
    is_path = local(text).exists() or text.startswith((".", "~", "/"))
    return local(text) if is_path else text


def plain(value: Any, folder: Path | None) -> Any:
    if isinstance(value, Path):
        return os.path.join(".", os.path.relpath(value, folder)) if folder else str(value)  # noqa: PTH118
    if isinstance(value, dict):
        return {key: plain(item, folder) for key, item in value.items()}
    return [plain(item, folder) for item in value] if isinstance(value, list | tuple) else value


def _code(value: Any, folder: Path | None) -> str:
    if isinstance(value, BridgeCall):
        arguments = [_code(argument, folder) for argument in value.arguments]
        arguments += [f"{name}={_code(item, folder)}" for name, item in value.options.items()]
        return f"bridge.{value.function}({', '.join(arguments)})"
    if isinstance(value, Path):
        return f"HERE / {os.path.relpath(value, folder)!r}" if folder else f"Path({str(value)!r})"
    return repr(value)
