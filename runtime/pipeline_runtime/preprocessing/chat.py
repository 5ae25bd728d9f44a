"""Chat templates. They come with a model, so they run in Jinja's sandbox."""

import json
import re
import time
from functools import lru_cache, partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

# These tags mark what a model is trained on, and write nothing themselves.
_MARKS = {"generation": "if true", "endgeneration": "endif"}
_MARK = re.compile(r"(\{%[-+]?\s*)((?:end)?generation)(?=\s*[-+]?%\})")


class _Namespace(Namespace):
    """Refuses private names, by which a template could get Python to call what it chose."""

    def __init__(self, *arguments: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            _refuse(f"a chat template may not set {name!r}")
        super().__setitem__(name, value)


def rendered(template: str, **variables: Any) -> str:
    return _compiled(template).render(variables)


@lru_cache(maxsize=16)
def _compiled(template: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: time.strftime(form),
        # As classes, these would also hand out their methods.
        "dict": lambda *pairs, **values: dict(*pairs, **values),
        "namespace": lambda *pairs, **values: _Namespace(*pairs, **values),
    }
    return sandbox.from_string(_MARK.sub(lambda tag: tag[1] + _MARKS[tag[2]], template))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
