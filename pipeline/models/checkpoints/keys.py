"""Renaming a checkpoint's keys."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pipeline.core.errors import PipelineError


def renamed(tensors: dict[str, Any], rename: Callable[[str], str | None]) -> dict[str, Any]:
    """``rename`` returns None to drop a key."""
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
