"""Running a user script, and knowing which code is the user's."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.core import own_code
from pipeline.core.cache import manifest
from pipeline.core.errors import PipelineError, suggestion
from pipeline.core.fingerprint import content_digest, described, digest, source_digest
from pipeline.hooks.catalog import CATALOGS
from pipeline.hooks.faults import user_code

_scripts: dict[Path, ModuleType] = {}
_script_folders: list[Path] = []
_script_helpers: list[Path] = []


@contextmanager
def user_script(path: Path | None) -> Iterator[None]:
    """Run a script. Its hooks and the modules beside it last only as long as the block."""
    with own_code.watching(path), _running(path) if path else nullcontext():
        yield


@contextmanager
def _running(path: Path) -> Iterator[None]:
    before = {kind: dict(catalog.added) for kind, catalog in CATALOGS.items()}
    loaded, search_path = set(sys.modules), list(sys.path)
    try:
        run_script(path)
        _script_helpers[:] = sorted(_own_modules(loaded).values())
        yield
    finally:
        added = [folder for folder in sys.path if folder not in search_path]
        folders = [Path(folder).resolve() for folder in added]
        own_code.unload({*_own_modules(loaded), *_passing_modules(loaded, folders)})
        # A library that stays loaded needs the folders that it added.
        sys.path[:] = [*search_path, *(f for f in added if not own_code.is_own(str(f)))]
        for state in (_scripts, _script_folders, _script_helpers):
            state.clear()
        for kind, catalog in CATALOGS.items():
            catalog.added = before[kind]


def run_script(path: Path, imports_from: Iterable[Path] = ()) -> ModuleType:
    """Run a script, once, as a part of the ``user_script`` block that is open."""
    if path.is_dir():
        raise PipelineError(f"user_script: {path} is a folder. Name a Python file.")
    if not path.is_file():
        advice = suggestion(path.name, (file.name for file in path.parent.glob("*.py")))
        raise PipelineError(f"user_script: {path} does not exist. {advice}")
    if path not in _scripts:
        module = ModuleType(f"pipeline_user_script{len(_scripts) or ''}")
        module.__file__ = str(path)
        _scripts[path] = sys.modules[module.__name__] = module
        for folder in (path.parent, *imports_from):
            _script_folders.append(folder)
            sys.path.append(str(folder))
        with user_code(f"user_script {path.name}", path):
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return _scripts[path]


def script_modules() -> list[ModuleType]:
    """The running user script, and the modules that it imported from its own folder."""
    files = {str(path) for path in _script_helpers}
    modules = list(sys.modules.values())
    return [m for m in modules if getattr(m, "__dict__", {}).get("__file__") in files]


def _own_modules(ignored: set[str]) -> dict[str, Path]:
    """The scripts, and the modules that they imported from their own folders."""
    found = {}
    for name in set(sys.modules) - ignored:
        file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
        homes = (folder / name.partition(".")[0] for folder in _script_folders)
        if file in _scripts or any(
            file == home.with_suffix(".py") or file.is_relative_to(home) for home in homes
        ):
            found[name] = file
    return found


def _passing_modules(ignored: set[str], folders: list[Path]) -> list[str]:
    """Those in the folders, whose names the next script may give to others.

    The rest stay, as loading a module twice can fail, unless they have hooks to register again.
    """
    modules = {k: v for k, v in own_code.modules_of_runs().items() if k not in ignored}
    hooks = [hook for catalog in CATALOGS.values() for hook in catalog.added.values()]
    homes = {getattr(hook, "__module__", None) for hook in hooks} - _own_modules(ignored).keys()
    return [
        name
        for name, file in modules.items()
        if homes & modules.keys() or any(map(file.resolve().is_relative_to, folders))
    ]


def hook_identity(function: Callable[..., Any], options: Mapping[str, Any]) -> str:
    """For reports, which are compared across machines and releases: its form must not change."""
    source = source_digest(function, portable=True)
    # A script that we wrote into the cache names this machine's folders.
    files = (file for file in _script_helpers if not manifest.KEY.fullmatch(file.parent.name))
    return digest([source, content_digest(files), described(options)])


def user_code_digest(code: Callable[..., Any]) -> str:
    """Covers a function or a class, and the script and modules that it may draw on."""
    if isinstance(code, type) and code.__module__.startswith("pipeline."):
        return ""  # code_digest covers ours
    return digest([source_digest(code), content_digest(_script_helpers)])
