"""What a loader gives, flattened: each item under its key, or under its place in a tuple."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
from PIL import Image

from pipeline_runtime.preprocessing.sound import Recording

Fields = dict[str, Any]


def fields_of(item: Any, place: str = "") -> Fields:
    """Flatten what a loader gives into named fields.

    ``({"ids": a}, b)`` gives ``ids`` and ``1``; ``((a, b),)`` gives ``0.0`` and ``0.1``.
    """
    if is_dataclass(item) and not isinstance(item, Mapping):
        item = vars(item)
    if isinstance(item, Mapping):
        return {str(key): _plain(value) for key, value in item.items() if value is not None}
    if not isinstance(item, tuple | list) or _is_column(item, is_nested=bool(place)):
        return {place or "0": _plain(item)}
    inner = (fields_of(part, f"{place}.{n}".lstrip(".")) for n, part in enumerate(item))
    return {name: value for fields in inner for name, value in fields.items()}


def _is_column(items: Sequence[Any], is_nested: bool) -> bool:
    is_alike = len(set(map(type, items))) < 2 and (is_nested or isinstance(items, list))
    return is_alike and all(isinstance(item, int | float | str | list) for item in items[:1])


def _plain(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    # A copy, since the loader may fill the same tensor again.
    return (value.float() if value.is_floating_point() else value).numpy().copy()


def as_numbers(value: Any) -> np.ndarray | None:
    """Return a value as an array of numbers, or ``None`` for a text, a picture or a ragged list."""
    if not isinstance(value, np.ndarray | np.generic | list | tuple | int | float):
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.dtype.kind == "f":
        return array.astype(np.float32, copy=False)
    return array if array.dtype.kind in "biu" else None


def arrays_in(fields: Fields) -> dict[str, np.ndarray]:
    found = {name: as_numbers(value) for name, value in fields.items()}
    return {name: array for name, array in found.items() if array is not None}


def length_of(value: Any) -> int | None:
    is_many = value.ndim > 0 if isinstance(value, np.ndarray) else isinstance(value, list | tuple)
    return len(value) if is_many else None


def samples_in(batch: Fields) -> list[Fields]:
    """Split a batch into samples, and drop the fields that belong to the batch as a whole."""
    size = next(filter(None, map(length_of, batch.values())), 0)
    columns = {name: value for name, value in batch.items() if length_of(value) == size}
    return [{name: value[index] for name, value in columns.items()} for index in range(size)]


def shown(fields: Fields) -> str:
    """Describe a sample's fields for a message."""
    arrays = arrays_in(fields)
    return ", ".join(
        f"{name!r} ({arrays[name].dtype} {list(arrays[name].shape)})"
        if name in arrays
        else f"{name!r} ({type(value).__name__})"
        for name, value in fields.items()
    )


def is_whole_plane(value: Any) -> bool:
    is_whole = isinstance(value, np.ndarray) and value.dtype.kind in "biu"
    return is_whole and value.squeeze().ndim == 2


def is_raw(sample: Fields) -> bool:
    """Tell whether a sample is a text, a picture or a recording that still needs preparing.

    Beside a tensor, a text is only a note, such as a file's name. Beside a picture, a plane of
    whole numbers is its mask.
    """
    if isinstance(next(iter(sample.values()), None), Image.Image):
        sample = {name: x for name, x in sample.items() if not is_whole_plane(x)}
    cells = (x[0] if isinstance(x, list) and x else x for x in sample.values())
    has_tensors = any(np.size(x) > 1 for x in sample.values() if isinstance(x, np.ndarray))
    return (
        any(isinstance(cell, str | Image.Image | Recording) for cell in cells) and not has_tensors
    )
