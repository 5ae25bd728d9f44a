"""A checkpoint's keys: which of them are the model's, and what the model calls them."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from pipeline_runtime.errors import PipelineError

_WRAPPERS = ("state_dict", "model_state_dict", "model", "module", "net", "app")
_OPTIMIZER = re.compile(r"optim(izers?)?(_states?(_dict)?)?")


def model_state(content: Mapping[Any, Any], kind: type) -> dict[str, Any]:
    """Return the model's entries of this type from a training checkpoint, under dotted names."""
    for name in _WRAPPERS:
        if isinstance(content.get(name), Mapping):
            return model_state(content[name], kind)
    kept = {name: item for name, item in content.items() if not _OPTIMIZER.fullmatch(str(name))}
    return {name: item for name, item in _flatten(kept, "") if isinstance(item, kind)}


def _flatten(content: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, item in content.items():
        if isinstance(item, Mapping):
            yield from _flatten(item, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", item


def renamed(tensors: dict[str, Any], rename: Callable[[str], str | None]) -> dict[str, Any]:
    """Return the tensors under their new names. ``rename`` returns ``None`` to drop a key."""
    origins: dict[str, str] = {}
    for key in tensors:
        if (name := rename(key)) is not None and origins.setdefault(name, key) != key:
            raise PipelineError(f"weights: {origins[name]!r} and {key!r} both become {name!r}")
    return {name: tensors[key] for name, key in origins.items()}


def apply_rules(key: str, rules: Mapping[str, str | None]) -> str | None:
    for pattern, replacement in rules.items():
        if replacement is not None:
            key = re.sub(pattern, replacement, key)
        elif re.search(pattern, key):
            return None
    return key


def without_wrapping(key: str, wanted: Collection[str]) -> str:
    """Undo DistributedDataParallel and torch.compile, unless the model has that very key."""
    while key not in wanted:
        shorter = re.sub(r"^module\.|(?<![^.])_orig_mod\.", "", key, count=1)
        if shorter == key:
            break
        key = shorter
    return key
