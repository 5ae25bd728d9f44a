"""JSON and YAML text as plain values, within limits."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from pipeline.core.errors import PipelineError

SUFFIXES = (".json", ".yaml", ".yml")
_LARGEST_MIB, _DEEPEST, _MOST_VALUES = 2, 64, 500_000
_TOO_DEEP = f"it is nested more than {_DEEPEST} levels deep"

_TAG = "tag:yaml.org,2002:"
_YAML_1_1_ONLY = {_TAG + name for name in ("bool", "timestamp", "value")}


class _Loader(yaml.SafeLoader):
    """Reads values as YAML 1.2 does: ``1e-3`` is a number, ``010`` ten, ``no`` and ``4:3`` text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in _YAML_1_1_ONLY]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        # An alias is one node until here, however much it stands for.
        _check_extent(node, _parts_of_node)
        return super().construct_document(node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=_twice(key.value), problem_mark=key.start_mark)
            seen.add(key.value)
        return node

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        if re.fullmatch(r"[-+]?\d+", node.value):
            return int(node.value)
        return node.value if ":" in node.value else self.construct_yaml_int(node)


_Loader.add_implicit_resolver(_TAG + "bool", re.compile("(?i)(true|false)$"), "tTfF")
_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)
_Loader.add_constructor(_TAG + "int", _Loader.construct_integer)


def _twice(key: str) -> str:
    return f"the key {key!r} appears twice"


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(_twice(key))
        mapping[key] = value
    return mapping


def _check_extent(root: Any, parts: Callable[[Any], Iterable[Any]]) -> None:
    level, count = [root], 1
    for _ in range(_DEEPEST + 1):
        below: list[Any] = []
        for value in level:
            below += parts(value)
            if count + len(below) > _MOST_VALUES:
                raise ValueError(
                    f"it holds over {_MOST_VALUES:,} values, with any aliases expanded"
                )
        level, count = below, count + len(below)
    if level:
        raise ValueError(_TOO_DEEP)


def _parts_of_node(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return (part for pair in node.value for part in pair)
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def _parts_of_value(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def read_recipe_file(path: Path) -> Any:
    suffix, limit = path.suffix.lower(), _LARGEST_MIB * 2**20
    if path.is_file() and suffix not in SUFFIXES:
        raise PipelineError(f"{path}: a recipe must be a .json, .yaml or .yml file")
    try:
        with path.open("rb") as file:
            text = file.read(limit + 1)
        if len(text) > limit:
            raise ValueError(f"a recipe may be at most {_LARGEST_MIB} MiB")
        if suffix != ".json":
            return yaml.load(text, _Loader)
        content = json.loads(text, object_pairs_hook=_without_repeats)
        _check_extent(content, _parts_of_value)
    except OSError as error:
        raise PipelineError(f"cannot read the recipe {path}: {error.strerror}") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise PipelineError(f"{path}: {_cause(error)}") from error
    return content


def read_setting(setting: str) -> tuple[str, Any]:
    """The key and value of one ``--set KEY=VALUE``."""
    key, equals, text = setting.partition("=")
    if not equals or not key.strip():
        raise PipelineError(f"--set {setting}: expected KEY=VALUE, such as goals.max_drop=0.5")
    try:
        return key.strip(), yaml.load(text, _Loader)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise PipelineError(f"--set {setting:.200}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if isinstance(error, UnicodeError | yaml.reader.ReaderError):
        return f"it is not UTF-8 text; save it as UTF-8 ({str(error).splitlines()[0]})"
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        mark = error.problem_mark
        return f"{error.problem}: line {mark.line + 1} column {mark.column + 1}"
    return " ".join(str(error).split())
