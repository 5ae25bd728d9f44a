"""A result as it may be shown: every text in it goes through ``core.redaction``."""

from collections.abc import Callable
from dataclasses import is_dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from pipeline.core.redaction import clean_recipe
from pipeline.report.model import Report
from pipeline_runtime.records import Record
from pipeline_runtime.redaction import clean, clean_but_for_home, without_home

Content = TypeVar("Content")

# Digests, numbers and base64: long, and a secret's form may turn up in them by chance.
_NOT_TEXT = {"keys", "sources", "evidence", "sketches", "jpeg"}
RECIPE_PATHS = ("model", "user_script", "output", "cache")


def cleaned(content: Content, any_home: bool = False) -> Content:
    return _cleaned(content, cache(partial(clean, any_home=any_home)))


def cleaned_but_for_home(content: Content) -> Content:
    return _cleaned(content, cache(clean_but_for_home))


def _cleaned(value: Any, clean_text: Callable[[str], str], field: str = "") -> Any:
    if isinstance(value, str | int | float) or field in _NOT_TEXT:
        return clean_text(value) if type(value) is str and field not in _NOT_TEXT else value
    if field in ("recipe", "passes"):
        sections = clean_recipe(value if field == "recipe" else {field: value}, clean_text)
        return sections if field == "recipe" else sections[field]
    if isinstance(value, dict):
        return {_cleaned(k, clean_text): _cleaned(v, clean_text) for k, v in value.items()}
    if type(value) in (list, tuple) and not set(map(type, value)) <= {int, float}:
        return type(value)(_cleaned(item, clean_text) for item in value)
    if is_dataclass(type(value)) or isinstance(value, BaseModel | Record):
        new = {name: _cleaned(item, clean_text, name) for name, item in vars(value).items()}
        is_model = isinstance(value, BaseModel | Record)
        return value.model_copy(update=new) if is_model else replace(value, **new)
    return value


def with_short_paths(report: Report) -> Report:
    """Make paths in the home folder relative, so that they can be both shown and opened."""
    here = Path.cwd()

    def short(path: Any) -> Any:
        is_near = isinstance(path, str) and here in Path(path).parents
        is_at_home = without_home(str(here)).startswith("~")
        return f"./{Path(path).relative_to(here).as_posix()}" if is_near and is_at_home else path

    paths = {key: short(report.recipe.get(key)) for key in RECIPE_PATHS}
    update = {
        "model": short(report.model),
        "recipe": report.recipe | paths,
        "other_providers": {k: with_short_paths(v) for k, v in report.other_providers.items()},
    }
    return report.model_copy(update=update)
