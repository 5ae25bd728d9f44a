"""Runs a user script, and digests the user's code for cache keys and reports."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.core.cache import manifest
from pipeline.core.fingerprint import (
    OUR_FOLDERS,
    content_digest,
    described,
    digest,
    is_own,
    source_digest,
    source_file,
    unkeyed,
)
from pipeline.hooks import modules
from pipeline.hooks.catalog import CATALOGS
from pipeline.hooks.faults import user_code
from pipeline.hooks.self_contained import is_self_contained
from pipeline_runtime.errors import PipelineError, suggestion


@dataclass
class _Script:
    """The user script that is running, with any further scripts that it ran."""

    modules: dict[Path, ModuleType] = field(default_factory=dict)
    texts: dict[Path, bytes] = field(default_factory=dict)
    folders: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    """The scripts, and the modules that they imported from their own folders."""
    key: str | None = None
    """The digest of those files, or ``None`` unless all of them are self-contained."""


_script = _Script()


@contextmanager
def user_script(path: Path | None) -> Iterator[None]:
    """Run a script. Its hooks and the modules beside it last only as long as the block."""
    with modules.fresh_modules(), _running(path) if path else nullcontext():
        yield


@contextmanager
def _running(path: Path) -> Iterator[None]:
    global _script
    before = {kind: dict(catalog.added) for kind, catalog in CATALOGS.items()}
    search_path, to_unload = list(sys.path), set[str]()
    try:
        with modules.kept_set_aside():
            loaded = set(sys.modules)
            try:
                run_script(path)
                beside = _modules_beside(loaded)
                _script.files, _script.key = sorted(beside.values()), _key_of(beside)
                yield
            finally:
                folders = [Path(f).resolve() for f in sys.path if f not in search_path]
                to_unload = _keep_for_next_script(loaded, folders)
    finally:
        added = [folder for folder in sys.path if folder not in search_path]
        modules.unload(to_unload)
        # A library that stays loaded needs the folders that it added.
        sys.path[:] = [*search_path, *(f for f in added if not is_own(str(f)))]
        _script = _Script()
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
    if path not in _script.modules:
        module = ModuleType(f"pipeline_user_script{len(_script.modules) or ''}")
        module.__file__ = str(path)
        _script.modules[path] = sys.modules[module.__name__] = module
        for folder in (path.parent, *imports_from):
            _script.folders.append(folder)
            sys.path.append(str(folder))
        with user_code(f"user_script {path.name}", path):
            _script.texts[path] = path.read_bytes()
            exec(compile(_script.texts[path], path, "exec"), vars(module))
    return _script.modules[path]


def script_modules() -> list[ModuleType]:
    """Return the running user script, and the modules that it imported from its own folder."""
    return [m for m in list(sys.modules.values()) if modules.file_of(m) in _script.files]


def _modules_beside(ignored: set[str]) -> dict[str, Path]:
    """Return the files of the scripts, and of the modules imported from their folders, by name."""
    found = {}
    for name in set(sys.modules) - ignored:
        file = modules.file_of(sys.modules[name]) or Path()
        homes = (folder / modules.package_of(name) for folder in _script.folders)
        if file in _script.modules or any(
            file == home.with_suffix(".py") or file.is_relative_to(home) for home in homes
        ):
            found[name] = file
    return found


def _key_of(files: Mapping[str, Path]) -> str | None:
    """Digest the files as they were loaded, or return ``None`` if one is not self-contained."""
    # A package may have further modules, which a hook imports only when it runs.
    importable = [name for name, file in files.items() if file.name != "__init__.py"]
    texts = {}
    for name, file in files.items():
        text = texts[name] = _script.texts.get(file, modules.loaded_text(file))
        if text is None or not is_self_contained(text, importable):
            return None
    return digest(texts)


def _keep_for_next_script(ignored: set[str], folders: list[Path]) -> set[str]:
    """Keep the modules from the folders that the script added, and return those to unload.

    Loading a module twice can fail, so they stay, unless they have hooks to register again.
    """
    beside = set(_modules_beside(ignored))
    others = {k: v for k, v in modules.modules_of_runs().items() if k not in ignored | beside}
    if any(catalog.added_by & others.keys() for catalog in CATALOGS.values()):
        return beside | others.keys()
    near = {k for k, file in others.items() if any(map(file.resolve().is_relative_to, folders))}
    # A package that was loaded before the script is not ours to set aside.
    packages = (set(map(modules.package_of, near)) & sys.modules.keys()) - ignored - beside
    modules.keep(packages)
    return beside | {name for name in near if modules.package_of(name) not in packages}


def hook_identity(function: Callable[..., Any], options: Mapping[str, Any]) -> str:
    """Digest a hook for reports. They are compared across releases, so the form must not change."""
    source = source_digest(function, portable=True)
    # A script that we wrote into the cache names this machine's folders.
    files = (file for file in _script.files if not manifest.KEY.fullmatch(file.parent.name))
    return digest([source, content_digest(files), described(options)])


def user_code_digest(code: Callable[..., Any]) -> str:
    """Digest a function or a class for a cache key.

    Only our own code and that of a self-contained script can be keyed. The digest of any other is
    marked as unkeyed, so the steps that use it are repeated in every run.
    """
    if isinstance(code, type) and code.__module__.startswith("pipeline."):
        return ""  # code_digest covers ours
    file, source = Path(source_file(code)), source_digest(code)
    if any(map(file.is_relative_to, OUR_FOLDERS)):
        return source
    return (
        digest([source, _script.key]) if _script.key and file in _script.files else unkeyed(source)
    )


def model_code_digest(code: Callable[..., Any]) -> str:
    """Digest code that builds or runs a model. A library's is keyed by its file alone."""
    return user_code_digest(code) if is_own(source_file(code)) else source_digest(code)
