"""Modules from the folders that scripts added to ``sys.path``, kept from one run to the next.

Loading a module twice can fail. But the next script may give its name to another file, and that
shows only when it imports the name, since it sets up ``sys.path`` as it runs.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from itertools import starmap
from types import ModuleType

from pipeline.core import own_code

_kept: dict[str, ModuleType] = {}


def package_of(name: str) -> str:
    return name.partition(".")[0]


def keep(packages: Iterable[str]) -> None:
    _kept.update({package: sys.modules[package] for package in packages})


@contextmanager
def set_aside() -> Iterator[None]:
    """Within the block, a kept module returns when it is imported. The others return after it."""
    packages = {name for name, module in _kept.items() if sys.modules.get(name) is module}
    names = [name for name in list(sys.modules) if package_of(name) in packages]
    finder = _Returning({name: sys.modules.pop(name) for name in names})
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for package in packages - sys.modules.keys():
            finder.put_back(package)


class _Returning(MetaPathFinder, Loader):
    def __init__(self, modules: dict[str, ModuleType]) -> None:
        self._modules = modules

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        # They go together, as one may hold on to another.
        if name in self._modules and any(starmap(own_code.is_shadowed, self._modules.items())):
            self._modules.clear()
        return ModuleSpec(name, self) if name in self._modules else None

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever this leaves in ``sys.modules``."""
        self.put_back(module.__name__)

    def put_back(self, package: str) -> None:
        for name in [name for name in self._modules if package_of(name) == package]:
            sys.modules[name] = self._modules.pop(name)
