"""Running a user script, and knowing which code is the user's."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.core import own_code
from pipeline.core.cache import manifest
from pipeline.core.fingerprint import content_digest, described, digest, source_digest
from pipeline.hooks import kept
from pipeline.hooks.catalog import CATALOGS
from pipeline.hooks.faults import user_code
from pipeline_runtime.errors import PipelineError, suggestion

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
    search_path, passing = list(sys.path), set[str]()
    try:
        with kept.set_aside():
            loaded = set(sys.modules)
            try:
                run_script(path)
                _script_helpers[:] = sorted(_own_modules(loaded).values())
                yield
            finally:
                folders = [Path(f).resolve() for f in sys.path if f not in search_path]
                passing = _keep_or_pass(loaded, folders)
    finally:
        added = [folder for folder in sys.path if folder not in search_path]
        own_code.unload(passing)
        own_code.forget(_scripts)
        # A library that stays loaded needs the folders that it added.
        sys.path[:] = [*search_path, *(f for f in added if not own_code.is_own(str(f)))]
        for state in (_scripts, _script_folders, _script_helpers):
            state.clear()
        for kind, catalog in CATALOGS.items():
            catalog.added = before[kind]
            catalog.added_by.clear()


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


def _keep_or_pass(ignored: set[str], folders: list[Path]) -> set[str]:
    """Keeps the modules from the folders for the next script, and returns those to unload.

    Loading a module twice can fail, so they stay, unless they have hooks to register again.
    """
    own = set(_own_modules(ignored))
    modules = {
        k: v for k, v in own_code.modules_of_runs().items() if k not in ignored and k not in own
    }
    if any(catalog.added_by & modules.keys() for catalog in CATALOGS.values()):
        return own | modules.keys()
    near = {k for k, file in modules.items() if any(map(file.resolve().is_relative_to, folders))}
    # A package that was loaded before the script is not ours to set aside.
    packages = (set(map(kept.package_of, near)) & sys.modules.keys()) - ignored - own
    kept.keep(packages)
    return own | {name for name in near if kept.package_of(name) not in packages}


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
