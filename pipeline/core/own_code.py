"""Which of the user's files this process has loaded, and as what version.

Python's audit events tell of every file that runs as code, by whatever means it was found.
"""

import gc
import marshal
import os
import sys
import sysconfig
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import invalidate_caches
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import cache_from_source, source_from_cache
from pathlib import Path
from traceback import walk_stack
from types import FunctionType, ModuleType
from typing import Any

import xxhash

import pipeline_runtime
from pipeline.core.progress import say

RUNTIME_FOLDER = Path(pipeline_runtime.__file__).parent
OUR_FOLDERS = Path(__file__).parents[1], RUNTIME_FOLDER
_NOT_OWN = (*map(sysconfig.get_path, ("stdlib", "scripts")), *map(str, OUR_FOLDERS))
_LIBRARY_FOLDERS = tuple(os.path.realpath(folder) + os.sep for folder in _NOT_OWN)
_PYC_HEADER_BYTES = 16

_versions: dict[Path, str] = {}
_loaded_by_runs: set[Path] = set()
"""The others belong to the program that called us, and only it may load them again."""
_runs: list[Path | None] = []
"""The script of each run that is under way."""
_lock = threading.Lock()
_notes_data: ContextVar[bool] = ContextVar("notes_data", default=False)


@cache
def is_own(file: str) -> bool:
    real = os.path.realpath(file)
    is_installed = {"site-packages", "dist-packages"} & {*Path(file).parts, *Path(real).parts}
    return not (is_installed or real.startswith(_LIBRARY_FOLDERS) or file.startswith("<frozen"))


@contextmanager
def watching(script: Path | None) -> Iterator[None]:
    """For the length of a run, which must not meet what an earlier one loaded and is now edited."""
    with _lock:
        _start_listening()
        edited = {file for file, loaded in _versions.copy().items() if loaded != _on_disk(file)}
        if edited & _loaded_by_runs and not _runs:
            unload(modules_of_runs())
        for file in edited.intersection(_modules().values()):
            say(f"{file} may differ from what this process imported. Reload it.", "yellow")
        invalidate_caches()
        _runs.append(script)
    try:
        yield
    finally:
        _runs.remove(script)


@contextmanager
def noting_data_files() -> Iterator[None]:
    """Count the files that the user's code reads meanwhile, such as a vocabulary, as its own."""
    token = _notes_data.set(True)
    try:
        yield
    finally:
        _notes_data.reset(token)


def modules_of_runs() -> dict[str, Path]:
    """Without the packages that hold compiled code, which Python cannot load twice."""
    modules = _modules()
    compiled = {
        name.partition(".")[0]
        for name, file in modules.items()
        if file.name.endswith(tuple(EXTENSION_SUFFIXES))
    }
    return {
        name: file
        for name, file in modules.items()
        if file in _loaded_by_runs and name.partition(".")[0] not in compiled
    }


def unload(names: Collection[str]) -> None:
    for name in names:
        parent, _, child = name.rpartition(".")
        # `from package import child` would find it there.
        if getattr(sys.modules.get(parent), "__dict__", {}).get(child) is sys.modules.pop(name):
            delattr(sys.modules[parent], child)
    # A module that stays may hold on to one that went.
    if not modules_of_runs() and len(_runs) < 2:
        for file in _loaded_by_runs - set(_modules().values()):
            _loaded_by_runs.remove(file)
            _versions.pop(file, None)


def forget(scripts: Iterable[Path]) -> None:
    """No module holds on to a script, so an edit to one is no reason to load them again."""
    for file in _loaded_by_runs.intersection(map(_absolute, scripts)) - {*_modules().values()}:
        _loaded_by_runs.remove(file)
        _versions.pop(file, None)


def is_shadowed(name: str, module: ModuleType) -> bool:
    """Whether the name now leads to another file than the module's."""
    own = Path(_file_of(module) or "").resolve()
    return any(file.resolve() != own for file in _resolved([name], sys.path))


def loaded_so_far(search_path: list[str]) -> dict[str, list[str]]:
    """A script's own files are named from its folder, so that a cache can move with them."""
    modules = _modules()
    program = modules.pop("__main__", None) if _script_folder() else None
    files = {*_versions, *_resolved(modules, search_path)} - {program}
    return {"files": sorted(map(_named, files)), "modules": sorted(modules)}


def present_state(loaded: dict[str, list[str]], search_path: list[str]) -> list[Any]:
    """Changes with any of these files, and when a module's name leads to another one."""
    folder = _script_folder() or Path()
    files = {folder / name for name in loaded["files"]} | _resolved(loaded["modules"], search_path)
    state = []
    for file in files:
        now = _on_disk(file)
        state.append((_named(file), now, _versions.get(file, now)))
    # There is no telling whether a file elsewhere was reached from one of these two.
    is_elsewhere = any(Path(name).is_absolute() for name, *_ in state)
    return [sorted(state), is_elsewhere and [str(folder), str(Path.cwd())]]


def _script_folder() -> Path | None:
    return next((_absolute(script).parent for script in _runs if script), None)


def _named(file: Path) -> str:
    folder = _script_folder()
    return str(file.relative_to(folder) if folder and file.is_relative_to(folder) else file)


def _absolute(file: str | Path) -> Path:
    return Path(os.path.abspath(file))  # noqa: PTH100


def _resolved(names: Iterable[str], search_path: list[str]) -> set[Path]:
    found: set[Path] = set()
    for name in names:
        stems = (Path(folder, *name.split(".")) for folder in search_path)
        files = (f"{stem}{end}" for stem in stems for end in (f"{os.sep}__init__.py", ".py"))
        if file := next(filter(os.path.isfile, files), None):
            found.add(_absolute(file))
    return found


def _modules() -> dict[str, Path]:
    files = ((name, _file_of(module)) for name, module in sys.modules.copy().items())
    own = {name: _absolute(file) for name, file in files if file and is_own(file)}
    return {name: file for name, file in own.items() if file in _versions}


def _file_of(item: object) -> str | None:
    """Without asking the object, as that would make a lazy module load."""
    file = None
    if type(item) is FunctionType:
        file = item.__code__.co_filename
    elif issubclass(type(item), ModuleType):
        file = object.__getattribute__(item, "__dict__").get("__file__")
    return file if isinstance(file, str) else None


def _read(file: Path) -> bytes:
    """By its descriptor, so that this does not count as the user's code reading it."""
    with os.fdopen(os.open(file, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as opened:
        return opened.read()


def _on_disk(file: Path) -> str:
    try:
        return xxhash.xxh3_128_hexdigest(_read(file))
    except OSError:
        return ""


@cache
def _start_listening() -> None:
    """What the program loaded earlier need not be in ``sys.modules``, but its objects are alive."""
    kinds = (FunctionType, ModuleType)
    for name in {_file_of(item) for item in gc.get_objects() if issubclass(type(item), kinds)}:
        if name and is_own(name) and (version := _on_disk(file := _absolute(name))):
            _versions[file] = _drop_if_outdated(Path(cache_from_source(name)), file) or version
    sys.addaudithook(_hear)


def _drop_if_outdated(compiled: Path, source: Path) -> str | None:
    """Its version, if it is. Python itself misses an edit of the same size within one second."""
    version = None
    with suppress(OSError, ValueError, EOFError, SyntaxError):
        if compiled.stat().st_mtime_ns <= source.stat().st_ctime_ns:
            code = compile(_read(source), source, "exec", dont_inherit=True)
            if code != marshal.loads(_read(compiled)[_PYC_HEADER_BYTES:]):
                version = _on_disk(compiled)
                compiled.unlink()
    return version


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "exec":
        _note(getattr(arguments[0], "co_filename", "<"), is_run=True)
    elif event == "import" and arguments[1]:  # only a compiled module comes with its file
        _note(arguments[1], is_run=True)
    elif event == "open" and arguments[1] == "r":
        name = str(arguments[0])
        if name.endswith(".py") and _runs:  # for exec() of its text
            _note(name, is_run=False)
        elif name.endswith(".pyc") and is_own(name):
            with suppress(ValueError):
                _drop_if_outdated(Path(name), Path(source_from_cache(name)))
        elif _notes_data.get() and type(arguments[0]) is not int and _is_read_by_user(name):
            _note(name, is_run=False)


def _is_read_by_user(name: str) -> bool:
    """Tell whether a hook opened the file, and not the code that hands the hook its rows."""
    if name.startswith(("/proc/", "/sys/", "/dev/")):
        return False
    for frame, _ in walk_stack(sys._getframe(2)):
        if frame.f_globals.get("__name__", "").partition(".")[0] in (
            "pipeline",
            "pipeline_runtime",
            "datasets",
        ):
            return False
        if is_own(file := frame.f_code.co_filename) and not file.startswith("<"):
            return True
    return False


def _note(name: str, is_run: bool) -> None:
    if name.startswith("<") or not is_own(name):
        return
    file = _absolute(name)
    if (is_run or file not in _versions) and (version := _on_disk(file)):
        if not _runs:
            _loaded_by_runs.discard(file)
        elif file not in _versions:
            _loaded_by_runs.add(file)
        _versions[file] = version
