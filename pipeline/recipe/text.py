"""JSON and YAML text as plain values, within limits."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SafeConstructor, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from pipeline_runtime.errors import PipelineError

SUFFIXES = (".json", ".yaml", ".yml")
_LARGEST_MIB, _DEEPEST, _MOST_VALUES = 2, 64, 500_000
_MOST_YAML_ENTRIES = 25_000
_TOO_DEEP = f"it is nested more than {_DEEPEST} levels deep"
# ruamel.yaml asserts the version that a file declares, and hashes keys that are lists.
_FAULTS = (ValueError, YAMLError, RecursionError, AssertionError, TypeError)


class _Constructor(SafeConstructor):
    """Holds our own YAML rules, so that other users of the library keep theirs."""

    def construct_integer(self, node: Node) -> Any:
        """Read an integer, but keep codes with a leading zero, such as ``08``, as text."""
        is_code = re.fullmatch(r"[-+]?0[0-7_]*[89][\d_]*", str(node.value))
        return node.value if is_code else self.construct_yaml_int(node)


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.construct_integer)

# ruamel.yaml keeps these from YAML 1.1. A split or a revision may look like a date.
for _kind in ("timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_kind}", _Constructor.construct_yaml_str)


def _read_yaml(text: bytes | str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    if (root := yaml.compose(text)) is None:
        return None
    # An alias is one node until it is constructed, however much it stands for.
    _check_extent(root, _parts_of_node)
    return yaml.constructor.construct_document(root)


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            place = f": line {value.start_mark.line + 1}" if isinstance(value, Node) else ""
            raise ValueError(f"the key {key!r} appears twice{place}")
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


def _parts_of_node(node: Node) -> Iterable[Node]:
    if isinstance(node, MappingNode):
        # The library's own check for repeats skips a mapping with a merge, and quotes the values.
        _without_repeats((key.value, key) for key, _ in node.value if key.id == "scalar")
        return (part for pair in node.value for part in pair)
    return node.value if isinstance(node, SequenceNode) else ()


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
            # The parser takes a second for some thousands, so they are counted first.
            entries = re.findall(rb"(?m)^[ \t]*[^\s#].*", text.replace(b"\r", b"\n"))
            # A comma that ends a line adds no entry to it.
            commas = sum(len(re.findall(rb",(?!\s*$|\s+#)", line)) for line in entries)
            if len(entries) + commas > _MOST_YAML_ENTRIES:
                raise ValueError(f"it has over {_MOST_YAML_ENTRIES:,} lines and commas; use JSON")
            return _read_yaml(text)
        content = json.loads(text, object_pairs_hook=_without_repeats)
        _check_extent(content, _parts_of_value)
    except OSError as error:
        raise PipelineError(f"cannot read the recipe {path}: {error.strerror}") from error
    except _FAULTS as error:
        raise PipelineError(f"{path}: {_cause(error)}") from error
    return content


def read_setting(setting: str) -> tuple[str, Any]:
    """Split one ``--set KEY=VALUE`` into its key and its value."""
    key, equals, text = setting.partition("=")
    if not equals or not key.strip():
        raise PipelineError(f"--set {setting}: expected KEY=VALUE, such as goals.max_drop=0.5")
    try:
        return key.strip(), _read_yaml(text)
    except _FAULTS as error:
        raise PipelineError(f"--set {setting:.200}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if isinstance(error, UnicodeError | ReaderError):
        return f"it is not UTF-8 text; save it as UTF-8 ({str(error).splitlines()[0]})"
    if isinstance(error, MarkedYAMLError) and error.problem_mark:
        mark = error.problem_mark
        return f"{error.problem}: line {mark.line + 1} column {mark.column + 1}"
    return " ".join(str(error).split())
