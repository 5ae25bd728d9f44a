"""Keeps the user's modules up to date when one process makes several runs.

Python imports a module once, so a later run would not see an edit. But loading a module twice can
fail, so one that a run imported is loaded again only when it has to be.
"""

import marshal
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import invalidate_caches
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source
from pathlib import Path
from types import CodeType, ModuleType

from pipeline.core.fingerprint import is_own
from pipeline.core.progress import say


@dataclass(frozen=True)
class _Version:
    loader: object
    """Reloading a module gives it another loader, so this shows whether the text still applies."""
    text: bytes | None
    """The text that was loaded, or ``None`` if it was edited before we could read it."""
    is_of_a_run: bool
    """Whether a run imported the module. Otherwise only the calling program may reload it."""


_PYC_HEADER_BYTES = 16
_versions: dict[Path, _Version] = {}
_kept: dict[str, ModuleType] = {}
_lock, _open_runs = threading.Lock(), 0
_usual_get_code = SourceFileLoader.get_code


@contextmanager
def fresh_modules() -> Iterator[None]:
    """Unload the modules that were edited since an earlier run, and record this run's imports."""
    global _open_runs
    with _lock:
        if not _open_runs:
            _unload_edited()
        invalidate_caches()
        _open_runs += 1
        SourceFileLoader.get_code = _get_code  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        with _lock:
            _open_runs -= 1
            if not _open_runs:
                SourceFileLoader.get_code = _usual_get_code  # type: ignore[method-assign]


def _get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    """Compile a user's module from its text: byte code misses some edits within one second."""
    if not is_own(loader.path):
        return _usual_get_code(loader, name)
    text = loader.get_data(loader.path)
    _versions[Path(loader.path)] = _Version(loader, text, is_of_a_run=True)
    return loader.source_to_code(text, loader.path)


def _unload_edited() -> None:
    edited = set()
    for name, file in _own_modules().items():
        loader = _attribute(sys.modules.get(name), "__loader__")
        text = file.read_bytes() if file.is_file() else b""
        if file not in _versions or _versions[file].loader is not loader:
            loaded = None if _drop_outdated_byte_code(file, text) else text
            _versions[file] = _Version(loader, loaded, is_of_a_run=False)
        if _versions[file].text != text:
            edited.add(file)
    if edited & {*(modules := modules_of_runs()).values()}:
        unload(modules)
    for file in edited.intersection(_own_modules().values()):
        say(f"{file} may differ from what this process imported. Reload it.", "yellow")


def _drop_outdated_byte_code(file: Path, text: bytes) -> bool:
    """Tell whether a file was edited after Python compiled it, and if so remove the byte code."""
    with suppress(OSError, ValueError, EOFError, SyntaxError):
        compiled = Path(cache_from_source(file))
        if compiled.stat().st_mtime_ns <= file.stat().st_ctime_ns:
            code = marshal.loads(compiled.read_bytes()[_PYC_HEADER_BYTES:])
            if code != compile(text, file, "exec", dont_inherit=True):
                compiled.unlink()
                return True
    return False


def loaded_text(file: Path) -> bytes | None:
    """Return the text that a run imported from a file, or ``None`` if no run imported it."""
    version = _versions.get(file)
    return version.text if version and version.is_of_a_run else None


def modules_of_runs() -> dict[str, Path]:
    """Return the modules that runs imported, except packages with compiled code.

    Python cannot load compiled code twice.
    """
    modules = _own_modules()
    suffixes = tuple(EXTENSION_SUFFIXES)
    compiled = {package_of(name) for name, file in modules.items() if file.name.endswith(suffixes)}
    return {
        name: file
        for name, file in modules.items()
        if loaded_text(file) is not None and package_of(name) not in compiled
    }


def unload(names: Collection[str]) -> None:
    for name in names:
        parent, _, child = name.rpartition(".")
        # `from package import child` would find it there.
        if _attribute(sys.modules.get(parent), child) is sys.modules.pop(name):
            delattr(sys.modules[parent], child)


def package_of(name: str) -> str:
    return name.partition(".")[0]


def file_of(module: object) -> Path | None:
    file = _attribute(module, "__file__")
    return Path(file) if isinstance(file, str) else None


def _own_modules() -> dict[str, Path]:
    files = ((name, _attribute(module, "__file__")) for name, module in sys.modules.copy().items())
    return {name: Path(file) for name, file in files if isinstance(file, str) and is_own(file)}


def _attribute(module: object, name: str) -> object:
    """Read a module's attribute without ``getattr``, which would make a lazy module load."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__").get(name) if is_module else None


def keep(packages: Iterable[str]) -> None:
    """Keep packages from a folder that a script added to ``sys.path`` for the next script."""
    _kept.update({package: sys.modules[package] for package in packages})


@contextmanager
def kept_set_aside() -> Iterator[None]:
    """Hide the kept packages until the block imports them.

    The next script may give one's name to another file. That shows only when it imports the name,
    because it sets up ``sys.path`` as it runs.
    """
    packages = {name for name, module in _kept.items() if sys.modules.get(name) is module}
    names = [name for name in list(sys.modules) if package_of(name) in packages]
    finder = _KeptFinder({name: sys.modules.pop(name) for name in names})
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for package in packages - sys.modules.keys():
            finder.put_back(package)


class _KeptFinder(MetaPathFinder, Loader):
    def __init__(self, modules: dict[str, ModuleType]) -> None:
        self._modules = modules

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        # They are dropped together, because one may hold on to another.
        if name in self._modules and any(map(self._is_shadowed, self._modules)):
            self._modules.clear()
        return ModuleSpec(name, self) if name in self._modules else None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever this leaves in sys.modules.
        self.put_back(module.__name__)

    def put_back(self, package: str) -> None:
        for name in [name for name in self._modules if package_of(name) == package]:
            sys.modules[name] = self._modules.pop(name)

    def _is_shadowed(self, name: str) -> bool:
        """Tell whether the name now leads to another file than the kept module's."""
        folders = [str(Path(folder, *name.split(".")[:-1])) for folder in sys.path]
        found = PathFinder.find_spec(name.rpartition(".")[2], folders)
        kept = file_of(self._modules[name]) or Path()
        return bool(found and found.origin and Path(found.origin).resolve() != kept.resolve())
