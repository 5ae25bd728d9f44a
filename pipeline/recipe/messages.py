"""One plain message for a recipe that does not fit the schema."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from pipeline.hooks.catalog import CATALOGS
from pipeline.recipe.schema import Recipe
from pipeline_runtime.errors import nearest, suggestion

_HOOK_LISTS = {"metrics": "metric", "passes": "pass"}
_EXPECTED = {
    "model_type": "a mapping of options",
    "bool_type": "true or false",
    "dict_type": "a mapping",
    "tuple_type": "a list",
    "too_short": "a list with at least one item",
    "string_too_short": "some text",
}


def describe(
    error: ValidationError, section: tuple[str | int, ...] = (), root: type[BaseModel] = Recipe
) -> str:
    """Word a validation error.

    ``root`` was validated, and ``section`` is its place in the recipe.
    """
    # A misspelt key also shows up as a missing one; the misspelling is the cause.
    problem = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    location, kind, given = (*section, *problem["loc"]), problem["type"], problem["input"]
    fields = (_HOOK_LISTS.get(str(part), part) for part in location)
    hook = next((name for name in fields if name in CATALOGS), None)
    if kind == "extra_forbidden":
        cause = "unknown field. " + _advice(str(location[-1]), problem["loc"][:-1], root)
    elif kind == "missing":
        cause = "this field is required" + (", with data.source" if location == ("data",) else "")
    elif hook and callable(given):
        cause = f"expected a name. Put @Registry.register_{hook} on the function, and give its name"
    elif kind == "literal_error":
        choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
        cause = f"{given!r} is not valid. {suggestion(str(given), choices)}"
    elif kind == "value_error":
        cause = str(problem["ctx"]["error"])
    else:
        expected = _EXPECTED.get(kind) or problem["msg"].removeprefix("Input should be ")
        cause = f"expected {expected}, got {given!r:.80}"
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
    return cause if not field or cause.startswith(field) else f"{field}: {cause}"


def _advice(key: str, parents: Sequence[str | int], section: type[BaseModel]) -> str:
    for part in parents:
        if isinstance(part, str):
            section = next(_sections(section.model_fields[part].annotation))
    names = [field.alias or name for name, field in section.model_fields.items()]
    elsewhere = [path for path in _paths(Recipe) if path.rpartition(".")[2] == key]
    if elsewhere and not nearest(key, names):
        return f"Did you mean {' or '.join(map(repr, elsewhere))}?"
    return suggestion(key, names)


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)


def _paths(section: type[BaseModel]) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield name
        for inner in _sections(field.annotation):
            yield from (f"{name}.{path}" for path in _paths(inner))
