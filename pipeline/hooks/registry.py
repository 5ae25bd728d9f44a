"""Hooks: registered by decorator, named by recipes, and called with the recipe's options."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.core.errors import PipelineError, suggestion
from pipeline.core.fingerprint import content_digest, described, digest, source_digest
from pipeline.core.options import SWITCH_WORDS
from pipeline.hooks.faults import user_code
from pipeline.hooks.hook import Foreign as Foreign
from pipeline.hooks.hook import Function, Hook, has_kwargs

# For each kind: how many arguments come by position, and which can be asked for by name.
_CALLS = {
    "dataset": (0, {"source", "split"}),
    "pre_process": (1, {"size", "processor"}),
    "dataloader": (1, {"batch_size"}),
    "post_process": (1, set()),
    "metric": (2, {"scores"}),
    "pass": (1, set()),
}

_functions: dict[tuple[str, str], Function] = {}
_scripts: dict[Path, ModuleType] = {}
_script_folders: list[Path] = []
_script_helpers: list[Path] = []


def hook_decorator(
    kind: str, adapt: Callable[[str, Function], Function] = lambda kind, function: function
) -> Callable[..., Any]:
    def decorator(name: str | Function | None = None) -> Any:
        def add(function: Function) -> Function:
            own_name = name if isinstance(name, str) else function.__name__
            register(kind, own_name, adapt(kind, function))
            return function

        return add(name) if callable(name) else add

    return decorator


class Registry:
    """Decorators that name a function for recipes: ``@d``, ``@d()`` or ``@d("name")``."""

    register_dataset = staticmethod(hook_decorator("dataset"))
    register_pre_process = staticmethod(hook_decorator("pre_process"))
    register_dataloader = staticmethod(hook_decorator("dataloader"))
    register_post_process = staticmethod(hook_decorator("post_process"))
    register_metric = staticmethod(hook_decorator("metric"))
    register_pass = staticmethod(hook_decorator("pass"))


def register(kind: str, name: str, function: Function) -> None:
    _functions[kind, name] = function


def script_modules() -> list[ModuleType]:
    """The running user script, and the modules that it imported from its own folder."""
    files = {str(path) for path in _script_helpers}
    modules = list(sys.modules.values())
    return [m for m in modules if getattr(m, "__dict__", {}).get("__file__") in files]


def hook_names(kind: str) -> list[str]:
    return [name for registered, name in _functions if registered == kind]


def find_hook(kind: str, name: str, options: Mapping[str, Any], where: str) -> Hook:
    """Look a hook up and check its options. ``where`` is the recipe field that names it."""
    if (kind, name) not in _functions:
        # The tools that foreign hooks were written for ignore the case of names.
        same = (n for n in hook_names(kind) if n.lower() == name.lower())
        name = next((n for n in same if hasattr(_functions[kind, n], "foreign")), name)
    if (kind, name) not in _functions:
        names = hook_names(kind)
        advice = (
            suggestion(name, names)
            if names
            else f"Name a user_script that defines it with @Registry.register_{kind}."
        )
        raise PipelineError(f"{where}: no {kind} hook is named {name!r}. {advice}")
    function = _functions[kind, name]
    positional, offered = _CALLS[kind]
    signature = inspect.signature(function)
    keywords = list(signature.parameters)[positional:]
    for option in options:
        if option not in keywords and not has_kwargs(signature.parameters):
            raise PipelineError(
                f"{where}.{option}: hook {name!r} has no such option. "
                + suggestion(option, set(keywords) - offered)
            )
    options = {k: _as_meant(v, signature.parameters.get(k)) for k, v in options.items()}
    fingerprint = digest(
        [source_digest(function), content_digest(_script_helpers), described(options)]
    )
    hook = Hook(name, function, options, fingerprint)
    try:
        signature.bind(*range(positional), **dict.fromkeys({*options, *(offered & {*keywords})}))
    except TypeError as error:
        raise PipelineError(f"{where}: cannot call {hook}: {error}") from error
    return hook


def _as_meant(value: Any, parameter: inspect.Parameter | None) -> Any:
    """The text ``no`` would switch an option on."""
    is_switch = parameter and (
        isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")
    )
    return SWITCH_WORDS.get(value.lower(), value) if is_switch and isinstance(value, str) else value


@contextmanager
def user_script(path: Path | None) -> Iterator[None]:
    """Run a script. Its hooks and the modules beside it last only as long as the block."""
    if path is None:
        yield
        return
    functions, loaded = dict(_functions), set(sys.modules)
    try:
        run_script(path)
        _script_helpers[:] = sorted(_own_modules(loaded).values())
        yield
    finally:
        for name in _own_modules(loaded):
            del sys.modules[name]
        for folder in _script_folders:
            sys.path.remove(str(folder))
        for state in (_scripts, _script_folders, _script_helpers, _functions):
            state.clear()
        _functions.update(functions)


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
