"""Registering by decorator, and finding the hook that a recipe names."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from pipeline.core.fingerprint import described, digest
from pipeline.core.options import SWITCH_WORDS
from pipeline.core.redaction import with_home
from pipeline.hooks.catalog import CATALOGS, Named
from pipeline.hooks.hook import Function, Hook, has_kwargs
from pipeline.hooks.scripts import hook_identity, user_code_digest
from pipeline_runtime.errors import PipelineError, suggestion

# For each kind: how many arguments come by position, and which can be asked for by name.
_CALLS = {
    "dataset": (0, {"source", "split"}),
    "pre_process": (1, {"size", "processor"}),
    "dataloader": (1, {"batch_size"}),
    "post_process": (1, set()),
    "metric": (2, {"scores"}),
    "pass": (1, set()),
}


def hook_decorator(
    kind: str, adapt: Callable[[str, Function], Function] = lambda kind, function: function
) -> Callable[..., Any]:
    def decorator(name: str | Function | None = None) -> Any:
        def add(function: Function) -> Function:
            own_name = name if isinstance(name, str) else function.__name__
            if isinstance(function, type) and issubclass(function, Named):
                function.name = own_name
            CATALOGS[kind].add(own_name, adapt(kind, function))
            return function

        return add(name) if callable(name) else add

    return decorator


def _instance(kind: str, given: Any) -> Any:
    if not (isinstance(given, type) and issubclass(given, Named)):
        raise PipelineError(f"register_{kind} takes a subclass of {kind.title()}, not {given!r}")
    return given()


class Registry:
    """Decorators that give recipes a name to use: ``@d``, ``@d()`` or ``@d("name")``."""

    register_dataset = staticmethod(hook_decorator("dataset"))
    register_pre_process = staticmethod(hook_decorator("pre_process"))
    register_dataloader = staticmethod(hook_decorator("dataloader"))
    register_post_process = staticmethod(hook_decorator("post_process"))
    register_metric = staticmethod(hook_decorator("metric"))
    register_pass = staticmethod(hook_decorator("pass"))
    register_task = staticmethod(hook_decorator("task", _instance))
    register_target = staticmethod(hook_decorator("target", _instance))


def find_hook(kind: str, name: str, options: Mapping[str, Any], where: str) -> Hook:
    """Look a hook up and check its options. ``where`` is the recipe field that names it."""
    if name not in (names := CATALOGS[kind]):
        advice = (
            suggestion(name, names)
            if names
            else f"Name a user_script that defines it with @Registry.register_{kind}."
        )
        raise PipelineError(f"{where}: no {kind} hook is named {name!r}. {advice}")
    function = names[name]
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
    identity, options = hook_identity(function, options), with_home(options)
    fingerprint = digest([user_code_digest(function), described(options)])
    hook = Hook(name, function, options, fingerprint, identity)
    try:
        signature.bind(*range(positional), **dict.fromkeys({*options, *(offered & {*keywords})}))
    except TypeError as error:
        raise PipelineError(f"{where}: cannot call {hook}: {error}") from error
    return hook


def _as_meant(value: Any, parameter: inspect.Parameter | None) -> Any:
    """Turn a word such as ``no`` into a boolean, if the parameter is a switch."""
    is_switch = parameter and (
        isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")
    )
    return SWITCH_WORDS.get(value.lower(), value) if is_switch and isinstance(value, str) else value
