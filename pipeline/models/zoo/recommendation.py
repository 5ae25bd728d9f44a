"""torchrec's DeepFM and DLRM, whole and part by part."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from pipeline.models.zoo.registry import ModelZooRegistry, Package, Untrained

# torchrec's own requirements would pull the GPU build of fbgemm over the CPU one.
TORCHREC = Package(
    "torchrec",
    "pip install fbgemm-gpu-cpu tensordict torchmetrics pyre-extensions "
    "&& pip install --no-deps torchrec",
)

_BATCH, _WIDTH = 2, 10
_FEATURES = ["f1", "f2"]


def _tables() -> Any:
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

    return EmbeddingBagCollection(
        [
            EmbeddingBagConfig(_WIDTH, _WIDTH, name=f"t{number}", feature_names=[feature])
            for number, feature in enumerate(_FEATURES, start=1)
        ]
    )


def _dense(*shape: int) -> Any:
    import torch

    return torch.rand(_BATCH, *shape, _WIDTH)


def _pooled() -> Any:
    from torchrec import KeyedTensor

    return KeyedTensor(_FEATURES, [_WIDTH, _WIDTH], _dense(2).flatten(1))


def _bags() -> Any:
    import torch
    from torchrec import KeyedJaggedTensor

    return KeyedJaggedTensor.from_lengths_sync(_FEATURES, torch.arange(1, 9), torch.full((4,), 2))


def _alone(make: Callable[[], Any]) -> dict[str, Any]:
    return {"features": make()}


def _beside_dense(make: Callable[[], Any]) -> dict[str, Any]:
    return {"dense_features": _dense(), "sparse_features": make()}


def _build(path: str, *arguments: Any) -> Any:
    family, class_name = path.split(".")
    build = getattr(import_module(f"torchrec.models.{family}"), class_name)
    return build(*(argument() if callable(argument) else argument for argument in arguments))


def register(zoo: ModelZooRegistry) -> None:
    def add(name: str, example: Callable[[], Any], *construction: Any) -> None:
        factory = Untrained(partial(_build, *construction), needs=TORCHREC)
        zoo.register(name, factory, example, lambda output: {"output": output})

    dense, bags = partial(_alone, _dense), partial(_alone, _bags)
    whole, pooled = partial(_beside_dense, _bags), partial(_beside_dense, _pooled)
    stacked = partial(_beside_dense, partial(_dense, 2))
    add("deepfm_densearch", dense, "deepfm.DenseArch", _WIDTH, _WIDTH, _WIDTH)
    add("deepfm_interactionarch", pooled, "deepfm.FMInteractionArch", 3 * _WIDTH, _FEATURES, _WIDTH)
    add("deepfm_overarch", dense, "deepfm.OverArch", _WIDTH)
    add("deepfm_simpledeepfmnn", whole, "deepfm.SimpleDeepFMNN", _WIDTH, _tables, _WIDTH, _WIDTH)
    add("deepfm_sparsearch", bags, "deepfm.SparseArch", _tables)
    add("dlrm", whole, "dlrm.DLRM", _tables, _WIDTH, [_WIDTH, _WIDTH], [5, 1])
    add("dlrm_densearch", dense, "dlrm.DenseArch", _WIDTH, [_WIDTH, _WIDTH])
    add("dlrm_interactionarch", stacked, "dlrm.InteractionArch", len(_FEATURES))
    add("dlrm_overarch", dense, "dlrm.OverArch", _WIDTH, [5, 1])
    add("dlrm_sparsearch", bags, "dlrm.SparseArch", _tables)
