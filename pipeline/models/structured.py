"""A module's keyed inputs and nested outputs as plain tensors, which is all that a graph has."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from pipeline.core.errors import PipelineError

Tensors = dict[str, Any]


def flatten(example: Mapping[str, Any]) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
    """The example as tensors, and a function that turns those into the module's arguments."""
    import torch

    flat = {}
    for name, value in example.items():
        if _is_jagged(value) and value.weights_or_none() is None:
            flat[f"{name}_values"] = value.values()
            flat[f"{name}_lengths"] = value.lengths().reshape(len(value.keys()), -1)
        elif torch.is_tensor(value) or _is_keyed(value):
            flat[name] = value.values() if _is_keyed(value) else value
        else:
            raise PipelineError(
                f"example input {name!r} must be a tensor, a KeyedTensor or a KeyedJaggedTensor "
                f"without weights, not {type(value).__name__}"
            )

    def argument(name: str, like: Any, tensors: Tensors) -> Any:
        if _is_jagged(like):
            values, lengths = tensors[f"{name}_values"], tensors[f"{name}_lengths"]
            return type(like)(
                like.keys(), values, lengths=lengths.reshape(-1), stride=lengths.shape[1]
            )
        if _is_keyed(like):
            return type(like)(like.keys(), like.length_per_key(), tensors[name])
        return tensors[name]

    return flat, lambda tensors: {n: argument(n, like, tensors) for n, like in example.items()}


def named_tensors(output: Any, inputs: Tensors) -> Tensors:
    """Return every tensor in a module's result, named by its path, such as ``heads.pose``.

    A loss has no entry for each sample, and an input that is only handed back needs no judging.
    """
    if (parts := _parts(output)) is None:
        parts = {"output": output}
    elif isinstance(output, tuple | list) and not hasattr(output, "_asdict"):
        parts = {f"output_{place}": part for place, part in parts.items()}
    found: Tensors = {}
    for name, tensor in (leaf for key, part in parts.items() for leaf in _leaves(str(key), part)):
        if name == "loss" or inputs.get(name) is tensor:
            continue
        while name in found or name in inputs:
            name += "_out"
        found[name] = tensor
    return found


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    import torch

    if torch.is_tensor(value) or _is_keyed(value):
        yield name, value.values() if _is_keyed(value) else value
    for key, part in (_parts(value) or {}).items():
        yield from _leaves(f"{name}.{key}", part)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """Return a container's items under their keys or places, and ``None`` for anything else."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value))
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace) else None


def embedding_rows(module: Any, example: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """For each jagged input's values, the size of each feature's embedding table."""
    rows = {
        feature: table.num_embeddings
        for part in module.modules()
        for table in getattr(part, "embedding_bag_configs", list)()
        for feature in table.feature_names
    }
    features = {name: value.keys() for name, value in example.items() if _is_jagged(value)}
    return {
        f"{name}_values": tuple(rows[key] for key in keys)
        for name, keys in features.items()
        if set(keys) <= set(rows)
    }


def _is_jagged(value: Any) -> bool:
    return type(value).__name__ == "KeyedJaggedTensor"


def _is_keyed(value: Any) -> bool:
    return type(value).__name__ == "KeyedTensor"
