"""Digests of everything that a cached result can depend on."""

import hashlib
import inspect
import io
import json
import logging
import os
import re
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import pipeline_runtime

_PACKAGE = Path(__file__).parents[1]
_RUNTIME = Path(pipeline_runtime.__file__).parent
OUR_FOLDERS = _PACKAGE, _RUNTIME
_NOT_OWN = (*map(sysconfig.get_path, ("stdlib", "scripts")), *map(str, OUR_FOLDERS))
_LIBRARY_FOLDERS = tuple(os.path.realpath(folder) + os.sep for folder in _NOT_OWN)
_DEEPEST = 6
ONLY_READERS = ("cli", "report", "verdict")
"""The packages that ``code_digest`` leaves out, because they only read results."""
UNKEYED = "unkeyed-"
"""The prefix of a digest that does not cover everything that its result depends on."""
_UNKEYED_DIGEST = re.compile(UNKEYED + "[0-9a-f]{32}")


def digest(ingredients: Any) -> str:
    """Digest anything that JSON can hold. The result is unkeyed if an ingredient is."""
    text = json.dumps(ingredients, sort_keys=True, default=str)
    result = hashlib.sha256(text.encode()).hexdigest()[:32]
    return unkeyed(result) if _UNKEYED_DIGEST.search(text) else result


def unkeyed(partial_digest: str) -> str:
    """Mark a digest, so that the cache never reuses an earlier run's result under it."""
    return UNKEYED + partial_digest.removeprefix(UNKEYED)


@cache
def is_own(file: str) -> bool:
    """Tell whether a file is the user's code, and not Python's, a library's or ours."""
    real = os.path.realpath(file)
    is_installed = {"site-packages", "dist-packages"} & {*Path(file).parts, *Path(real).parts}
    return not (is_installed or real.startswith(_LIBRARY_FOLDERS) or file.startswith("<frozen"))


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_digest(paths: Iterable[Path]) -> str:
    return digest([(path.name, checksum(path)) for path in paths])


def listing_digest(paths: Iterable[Path]) -> str:
    """Digest the files' paths, sizes and dates, because a dataset can be too large to read."""
    stats = ((path, path.stat()) for path in paths)
    return digest([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats])


@cache
def code_digest(*libraries: str) -> str:
    """Digest the libraries' versions, and all of our code that can shape a cached result."""
    files = (file.relative_to(_PACKAGE) for file in sorted(_PACKAGE.rglob("*.py")))
    code = [_PACKAGE / file for file in files if file.parts[0] not in ONLY_READERS]
    code += sorted(_RUNTIME.rglob("*.py"))
    return digest([content_digest(code), [version(name) for name in libraries]])


def source_digest(function: Callable[..., Any], portable: bool = False) -> str:
    """Digest a function's file, and the values that it takes from outside its body.

    A ``portable`` digest is the same in any folder.
    """
    if isinstance(function, partial):
        given = described([function.args, function.keywords])
        return digest([source_digest(function.func, portable), given])
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        return _of_file(_file_of_class(function), [described(function)], portable)
    code = function.__code__
    outside = inspect.getclosurevars(function)
    values = [outside.nonlocals, outside.globals, function.__defaults__, function.__kwdefaults__]
    # The byte code stands in for the file of a function typed at a prompt.
    constants = (c for c in code.co_consts if not inspect.iscode(c))
    # A set of texts has another order in each process.
    ordered = [described(c) if _is_set_of_texts(c) else c for c in constants]
    body = [code.co_code.hex(), code.co_names, ordered]
    return _of_file(code.co_filename, [code.co_qualname, body, described(values)], portable)


def source_file(code: Callable[..., Any]) -> str:
    """Return the file that defines a function, a class or a callable object, or else ``""``."""
    if isinstance(code, partial):
        return source_file(code.func)
    code = inspect.unwrap(getattr(code, "__func__", code))
    return code.__code__.co_filename if inspect.isfunction(code) else _file_of_class(code)


def _file_of_class(item: object) -> str:
    module = inspect.getmodule(item if inspect.isclass(item) else type(item))
    return getattr(module, "__file__", None) or ""


def _is_set_of_texts(value: Any) -> bool:
    return isinstance(value, frozenset) and not all(isinstance(item, int) for item in value)


def _of_file(filename: str, parts: list[Any], portable: bool) -> str:
    files = [Path(filename)] if Path(filename).is_file() else []
    if portable and files:
        parts = _without_places(parts, files[0].read_text("utf-8", "replace"))
    return digest([content_digest(files) if files else None, *parts])


def _without_places(value: Any, source: str) -> Any:
    """Drop the absolute paths that the source does not spell out, such as ``__file__``."""
    if isinstance(value, dict):
        return {key: _without_places(item, source) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_places(item, source) for item in value]
    is_place = isinstance(value, str | Path) and Path(value).is_absolute()
    return None if is_place and not re.search(f"[\"']{re.escape(str(value))}", source) else value


def described(value: Any, depth: int = 0) -> Any:
    """Return a value's content in a form that ``digest`` takes, with no memory address in it."""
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
