"""A module's keyed inputs and nested outputs as plain tensors, which is all that a graph has."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, ValuesView
from dataclasses import fields, is_dataclass
from typing import Any

from pipeline_runtime.errors import PipelineError

Tensors = dict[str, Any]
# An object may refer to itself.
_DEEPEST = 8


def flatten(example: Mapping[str, Any]) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
    """Return the example as tensors, and a function from those to the module's arguments."""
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
    leaves = [leaf for key, part in parts.items() for leaf in _leaves(str(key), part, _DEEPEST)]
    # Labels are compared with the first, and a nested tensor is seldom the model's answer.
    outer = {*map(str, parts)}
    leaves.sort(key=lambda leaf: 0 if leaf[0] in outer else 1 if leaf[0].endswith("logits") else 2)
    found: Tensors = {}
    for name, tensor in leaves:
        if name == "loss" or inputs.get(name) is tensor:
            continue
        while name in found or name in inputs:
            name += "_out"
        found[name] = tensor
    return found


def _leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    import torch

    if _is_keyed(value):
        yield name, value.values()
    elif torch.is_tensor(value) and not isinstance(value, torch.nn.Parameter):
        yield name, value
    for key, part in (_parts(value) or {}).items() if depth else ():
        yield from _leaves(f"{name}.{key}", part, depth - 1)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """Return a container's items under their keys or places, and ``None`` for anything else."""
    import torch

    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list | deque | ValuesView):
        return value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value))
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    # transformers' cache of keys and values is the model's state, and no result.
    is_state = type(value).__module__.startswith("transformers.") or callable(value)
    if is_state or torch.is_tensor(value) or _is_keyed(value) or not hasattr(value, "__dict__"):
        return None
    return {name: part for name, part in vars(value).items() if not name.startswith("_")}


def embedding_rows(module: Any, example: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return the size of each feature's embedding table, for each jagged input's values."""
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
