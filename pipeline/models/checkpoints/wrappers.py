"""Finding the model's state among everything else that a training script saves."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_WRAPPERS = ("state_dict", "model_state_dict", "model", "module", "net", "app")
_OPTIMIZER = re.compile(r"optim(izers?)?(_states?(_dict)?)?")


def model_state(content: Mapping[Any, Any], kind: type) -> dict[str, Any]:
    """The model's entries of the given kind, under dotted names."""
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
