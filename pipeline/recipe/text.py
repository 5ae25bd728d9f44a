"""JSON and YAML text as plain values."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from pipeline.errors import PipelineError

_YAML_1_1_ONLY = tuple(f"tag:yaml.org,2002:{name}" for name in ("bool", "timestamp"))


class _Loader(yaml.SafeLoader):
    """Reads values as YAML 1.2 and JSON do: ``1e-3`` is a number, and ``no`` is text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in _YAML_1_1_ONLY]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_repeats((str(key.value), None) for key, _ in node.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("(?i)(true|false)$"), "tTfF")
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice")
        mapping[key] = value
    return mapping


def read_recipe_file(path: Path) -> Any:
    suffix = path.suffix.lower()
    if path.is_file() and suffix not in (".json", ".yaml", ".yml"):
        raise PipelineError(f"{path}: a recipe must be a .json, .yaml or .yml file")
    try:
        if suffix == ".json":
            return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        return yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise PipelineError(f"cannot read the recipe {path}: {error.strerror}") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise PipelineError(f"{path}: {_cause(error)}") from error


def read_setting(setting: str) -> tuple[str, Any]:
    """The key and value of one ``--set KEY=VALUE``."""
    key, equals, text = setting.partition("=")
    if not equals or not key.strip():
        raise PipelineError(f"--set {setting}: expected KEY=VALUE, such as goals.max_drop=0.5")
    try:
        return key.strip(), yaml.load(text, _Loader)
    except (ValueError, yaml.YAMLError) as error:
        raise PipelineError(f"--set {setting}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        mark = error.problem_mark
        return f"{error.problem}: line {mark.line + 1} column {mark.column + 1}"
    return " ".join(str(error).split())
