"""Telling the hooks that were written for Olive from ours."""

from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.hooks.catalog import CATALOGS
from pipeline.hooks.hook import Function, Hook
from pipeline.hooks.registry import find_hook

_ASKS_FOR = "olive_asks_for"


def marked(function: Function, asks_for: Iterable[str] = ()) -> Function:
    """It is offered only ``asks_for``: its parameters' names may mean something else here."""
    vars(function)[_ASKS_FOR] = frozenset(asks_for)
    return function


class OliveHook(Hook):
    """It gets what the hook before it returned, untouched, and so the source's own labels."""

    @property
    def runs_model(self) -> bool:
        return self.asks_for("model_path")

    def asks_for(self, name: str) -> bool:
        return name in getattr(self.function, _ASKS_FOR)


def is_olives(hook: Hook | None) -> bool:
    return isinstance(hook, OliveHook)


def find_any_hook(kind: str, name: str, options: Mapping[str, Any], where: str) -> Hook:
    """Like ``find_hook``. Olive ignores the case of its hooks' names."""
    if name not in (known := CATALOGS[kind]):
        same = (n for n in known if n.lower() == name.lower() and hasattr(known[n], _ASKS_FOR))
        name = next(same, name)
    hook = find_hook(kind, name, options, where)
    if not hasattr(hook.function, _ASKS_FOR):
        return hook
    return OliveHook(hook.name, hook.function, hook.options, hook.fingerprint)
