"""Hooks that were written for Olive: telling them from ours, and calling them as it would."""

import inspect
from collections.abc import Iterable, Mapping
from functools import wraps
from inspect import Parameter
from typing import Any

from pipeline.hooks.catalog import CATALOGS
from pipeline.hooks.hook import Function, Hook
from pipeline.hooks.registry import find_hook

_ASKS_FOR = "olive_asks_for"
# Olive hands these to every pre-process hook of a Hugging Face model.
_ABOUT_THE_MODEL = ("model_name", "task", "trust_remote_code")


def marked(function: Function, asks_for: Iterable[str] = ()) -> Function:
    """Mark a function as Olive's, so that it is offered only the values in ``asks_for``."""
    vars(function)[_ASKS_FOR] = frozenset(asks_for)
    return function


class OliveHook(Hook):
    """A hook that gets the previous hook's result untouched, with the source's own labels."""

    @property
    def runs_model(self) -> bool:
        return self.asks_for("model_path")

    def asks_for(self, name: str) -> bool:
        return name in getattr(self.function, _ASKS_FOR)


def is_olives(hook: Hook | None) -> bool:
    return isinstance(hook, OliveHook)


def find_any_hook(kind: str, name: str, options: Mapping[str, Any], where: str) -> Hook:
    """Find one of our hooks or one of Olive's, whose names may be in any letter case."""
    if name not in (known := CATALOGS[kind]):
        same = (n for n in known if n.lower() == name.lower() and hasattr(known[n], _ASKS_FOR))
        name = next(same, name)
    hook = find_hook(kind, name, options, where)
    if not hasattr(hook.function, _ASKS_FOR):
        return hook
    return OliveHook(hook.name, hook.function, hook.options, hook.fingerprint, hook.identity)


def adapted(kind: str, function: Function) -> Function:
    parameters = list(inspect.signature(function).parameters.values())
    by_position = parameters[: kind != "dataset"]
    rest = parameters[len(by_position) :]
    named = {p.name: p for p in rest if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    others = [p for p in rest if p.kind is p.VAR_KEYWORD]
    required = [name for name, p in named.items() if p.default is p.empty]
    unwanted = [
        n for n in _ABOUT_THE_MODEL if kind == "pre_process" and not others and n not in named
    ]

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        options = dict.fromkeys(required) | {k: v for k, v in options.items() if k not in unwanted}
        if kind == "pre_process" and "cache_key" in {*options, *named}:
            # Such a cache does not know which rows it holds, and would serve calibration's
            # samples for evaluation.
            options["cache_key"] = None
        if kind == "post_process":
            return _as_arrays(function(as_tensors(*arguments), **options))
        return function(*arguments, **options)

    optional = [Parameter(n, Parameter.KEYWORD_ONLY, default=None) for n in (*named, *unwanted)]
    vars(call)["__signature__"] = inspect.Signature([*by_position, *optional, *others])
    asks_for = set()
    if kind == "pre_process" and others and "size" not in named:
        asks_for.add("size")
    if kind == "dataloader" and "batch_size" in required:
        asks_for.add("batch_size")
    return marked(call, asks_for)


def as_tensors(output: Any) -> Any:
    import torch

    if isinstance(output, Mapping):
        return {name: torch.tensor(array) for name, array in output.items()}
    return torch.tensor(output)


def _as_arrays(result: Any) -> Any:
    if isinstance(result, Mapping):
        return {name: _as_arrays(value) for name, value in result.items()}
    return result.detach().cpu().numpy() if hasattr(result, "detach") else result
