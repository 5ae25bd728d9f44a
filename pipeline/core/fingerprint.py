"""Digests of everything that a cached result can depend on."""

import hashlib
import inspect
import io
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.own_code import RUNTIME_FOLDER, is_own

_PACKAGE = Path(__file__).parents[1]
_DEEPEST = 6
ONLY_READERS = ("cli", "report", "verdict")
"""What ``code_digest`` leaves out. A folder that is new or was moved is covered by itself."""
OF_OWN_CODE: set[str] = set()
"""Digests of the user's code, which may import more as it runs, and those made from them."""
_DIGEST = re.compile('"([0-9a-f]{32})"')


def digest(ingredients: Any) -> str:
    text = json.dumps(ingredients, sort_keys=True, default=str)
    result = hashlib.sha256(text.encode()).hexdigest()[:32]
    if OF_OWN_CODE and not OF_OWN_CODE.isdisjoint(_DIGEST.findall(text)):
        OF_OWN_CODE.add(result)
    return result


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
    code += sorted(RUNTIME_FOLDER.rglob("*.py"))
    return digest([content_digest(code), [version(name) for name in libraries]])


def source_digest(function: Callable[..., Any], portable: bool = False) -> str:
    """Covers a user's function: its file, and the values it takes from outside its body.

    A ``portable`` one is the same in any folder.
    """
    if isinstance(function, partial):
        given = described([function.args, function.keywords])
        return digest([source_digest(function.func, portable), given])
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        kind = function if inspect.isclass(function) else type(function)
        module_file = getattr(inspect.getmodule(kind), "__file__", "")
        return _of_file(module_file or "", [described(function)], portable)
    code = function.__code__
    outside = inspect.getclosurevars(function)
    values = [outside.nonlocals, outside.globals, function.__defaults__, function.__kwdefaults__]
    # The byte code stands in for the file of a function typed at a prompt.
    constants = (c for c in code.co_consts if not inspect.iscode(c))
    # A set of texts has another order in each process.
    ordered = [described(c) if _is_set_of_texts(c) else c for c in constants]
    body = [code.co_code.hex(), code.co_names, ordered]
    return _of_file(code.co_filename, [code.co_qualname, body, described(values)], portable)


def _is_set_of_texts(value: Any) -> bool:
    return isinstance(value, frozenset) and not all(isinstance(item, int) for item in value)


def _of_file(filename: str, parts: list[Any], portable: bool) -> str:
    files = [Path(filename)] if Path(filename).is_file() else []
    if portable and files:
        parts = _without_places(parts, files[0].read_text("utf-8", "replace"))
    result = digest([content_digest(files) if files else None, *parts])
    if is_own(filename):
        OF_OWN_CODE.add(result)
    return result


def _without_places(value: Any, source: str) -> Any:
    """Drops the absolute paths that the source does not spell out, such as ``__file__``."""
    if isinstance(value, dict):
        return {key: _without_places(item, source) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_places(item, source) for item in value]
    is_place = isinstance(value, str | Path) and Path(value).is_absolute()
    return None if is_place and not re.search(f"[\"']{re.escape(str(value))}", source) else value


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
