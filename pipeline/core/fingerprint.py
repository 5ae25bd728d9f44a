"""Digests of everything that a cached result can depend on."""

import hashlib
import inspect
import io
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

_PACKAGE = Path(__file__).parents[1]
_DEEPEST = 6
ONLY_READERS = ("cli", "report", "verdict")
"""What ``code_digest`` leaves out. A folder that is new or was moved is covered by itself."""


def digest(ingredients: Any) -> str:
    text = json.dumps(ingredients, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_digest(paths: Iterable[Path]) -> str:
    return digest([(path.name, checksum(path)) for path in paths])


def listing_digest(paths: Iterable[Path]) -> str:
    """Changes when any of the files does, without reading them: datasets can be huge."""
    stats = ((path, path.stat()) for path in paths)
    return digest([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats])


@cache
def code_digest(*libraries: str) -> str:
    """Covers the libraries' versions, and all of our code that can shape a cached result."""
    files = (file.relative_to(_PACKAGE) for file in sorted(_PACKAGE.rglob("*.py")))
    code = [_PACKAGE / file for file in files if file.parts[0] not in ONLY_READERS]
    return digest([content_digest(code), [version(name) for name in libraries]])


def source_digest(function: Callable[..., Any]) -> str:
    """Covers a user's function: its file, and the values it takes from outside its body."""
    if isinstance(function, partial):
        return digest([source_digest(function.func), described([function.args, function.keywords])])
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        kind = function if inspect.isclass(function) else type(function)
        module_file = getattr(inspect.getmodule(kind), "__file__", "")
        return digest([_text_digest(module_file), described(function)])
    code = function.__code__
    outside = inspect.getclosurevars(function)
    values = [outside.nonlocals, outside.globals, function.__defaults__, function.__kwdefaults__]
    # The byte code stands in for the file of a function typed at a prompt.
    body = [code.co_code.hex(), code.co_names, [c for c in code.co_consts if not inspect.iscode(c)]]
    return digest([_text_digest(code.co_filename), code.co_qualname, body, described(values)])


def described(value: Any, depth: int = 0) -> Any:
    """A value's content in a form that ``digest`` takes, with no memory address in it."""
    if value is None or isinstance(value, int | float | str | bytes | Path):
        return value
    if inspect.ismodule(value) or inspect.isroutine(value) or inspect.isclass(value):
        return getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    if depth > _DEEPEST or isinstance(value, io.IOBase | logging.Logger):
        return type(value).__name__
    if hasattr(value, "__array__") and hasattr(value, "dtype"):
        array = np.asarray(value.detach().double() if hasattr(value, "detach") else value)
        return [array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
    if isinstance(value, Mapping):
        return {str(key): described(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [described(item, depth + 1) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=str)
    return [type(value).__name__, described(getattr(value, "__dict__", None), depth + 1)]


def _text_digest(filename: str) -> str | None:
    path = Path(filename)
    return content_digest([path]) if path.is_file() else None
