"""torchrec's keyed inputs as plain tensors, which is all that an ONNX graph takes."""

from collections.abc import Callable, Mapping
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
        elif torch.is_tensor(value) or is_keyed(value):
            flat[name] = value.values() if is_keyed(value) else value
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
        if is_keyed(like):
            return type(like)(like.keys(), like.length_per_key(), tensors[name])
        return tensors[name]

    return flat, lambda tensors: {n: argument(n, like, tensors) for n, like in example.items()}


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


def is_keyed(value: Any) -> bool:
    return type(value).__name__ == "KeyedTensor"
