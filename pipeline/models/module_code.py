"""A digest of the user's own code behind a module, for classes that no file holds."""

import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from pipeline.core.fingerprint import described, digest
from pipeline.core.own_code import is_own

_TORCH_STATE = {"_modules", "_parameters", "_buffers"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def behaviour_digest(module: Any) -> str:
    """Covers plain attributes, and what ``forward`` and the hooks can reach by name."""
    parts = list(module.modules())
    owners = list(dict.fromkeys(base for part in parts for base in type(part).__mro__))
    # Plain attributes, such as a temperature or a config, change the graph as weights do.
    facts = [
        _content({k: v for k, v in vars(part).items() if k not in _TORCH_STATE}) for part in parts
    ]
    pending = [hook for part in parts for kind in _HOOKS for hook in vars(part)[kind].values()]
    pending += [item for part in parts for item in vars(part).values() if callable(item)]
    names, seen = dict.fromkeys(["forward", "__call__"]), {id(part): part for part in parts}
    while True:
        spaces = [vars(owner) for owner in owners if _is_users(owner)]
        pending += [space[name] for space in spaces for name in names if name in space]
        if not (fresh := {id(item): item for item in pending if id(item) not in seen}):
            break
        seen |= fresh
        pending = []
        for item in fresh.values():
            if isinstance(item, FunctionType):
                if is_own(item.__code__.co_filename):
                    codes = list(_with_inner(item.__code__))
                    used = [name for code in codes for name in code.co_names]
                    names |= dict.fromkeys(used)
                    pending += [item.__globals__[n] for n in used if n in item.__globals__]
                    pending += _captured(item)
                    facts.append([*map(_instructions, codes)])
                pending.append(inspect.unwrap(item))
            elif isinstance(item, partial):
                pending += [item.func, *item.args, *item.keywords.values()]
            elif isinstance(item, property):
                pending.append(item.fget)
            elif isinstance(item, staticmethod | classmethod) or inspect.ismethod(item):
                pending.append(item.__func__)
            else:
                is_space = inspect.isclass(item) or inspect.ismodule(item)
                owners.append(item if is_space else type(item))
            facts.append(_content(item))
    # Equal numbers may or may not be one object, and so be met once or twice.
    constants = [[_content(space[n]) for n in names if n in space] for space in spaces]
    return digest([facts, constants])


def _is_users(owner: Any) -> bool:
    home = inspect.getmodule(owner)
    file = getattr(home, "__file__", None)
    return home is None or home.__name__ == "__main__" or bool(file and is_own(file))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _with_inner(inner)


def _instructions(code: CodeType) -> list[Any]:
    constants = [described(item) for item in code.co_consts if not inspect.iscode(item)]
    return [code.co_code.hex(), code.co_names, constants]


def _captured(function: FunctionType) -> list[Any]:
    enclosed = inspect.getclosurevars(function).nonlocals
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return [*enclosed.values(), *defaults]


def _content(value: Any) -> Any:
    try:
        return described(value)
    except (RuntimeError, TypeError):
        # A hook may have kept tensors that cannot be read, such as those of a trace.
        return type(value).__name__
