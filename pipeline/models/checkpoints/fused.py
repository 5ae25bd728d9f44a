"""Fusing query, key and value projections, and converting Hugging Face's ViT keys to timm's."""

import re
from collections.abc import Collection
from typing import Any

import torch

from pipeline.core.progress import say
from pipeline.models.checkpoints.keys import apply_rules, renamed
from pipeline_runtime.errors import PipelineError, listing

_PARTS = (":q", ":k", ":v")
_HUGGING_FACE_EPS = 1e-12
# Where there are two spellings, the hub files' comes first and transformers 5's second.
_VIT_TO_TIMM = {
    r"^vit\.": "",
    r"^embeddings\.cls_token$": "cls_token",
    r"^embeddings\.position_embeddings$": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection\.": "patch_embed.proj.",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"\.attention\.attention\.(?=([qkv]))(?:query|key|value)\.(\w+)$": r".attn.qkv.\2:\1",
    r"\.attention\.([qkv])_proj\.(\w+)$": r".attn.qkv.\2:\1",
    r"\.attention\.(output\.dense|o_proj)\.": ".attn.proj.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"^layernorm\.": "norm.",
    r"^classifier\.": "head.",
}


def vit_to_timm(tensors: dict[str, Any], module: Any, wanted: Collection[str]) -> dict[str, Any]:
    def rename(key: str) -> str:
        name = apply_rules(key, _VIT_TO_TIMM) or key
        # A key that has no place keeps the name that the user knows it by.
        return name if key not in wanted and name.partition(":")[0] in wanted else key

    result = renamed(tensors, rename)
    if any(name.endswith(_PARTS) for name in result.keys() - tensors.keys()):
        _mention_eps(module)
    return result


def _mention_eps(module: Any) -> None:
    norms = (part for part in module.modules() if isinstance(part, torch.nn.LayerNorm))
    if other := sorted({norm.eps for norm in norms} - {_HUGGING_FACE_EPS}):
        say(
            f"weights: the model's LayerNorm eps is {listing(other)}, and Hugging Face's ViT "
            f"defaults to {_HUGGING_FACE_EPS}. Outputs differ unless it matches the checkpoint's.",
            style="yellow",
        )


def fuse_qkv(tensors: dict[str, Any]) -> dict[str, Any]:
    """Concatenate ``name:q``, ``name:k`` and ``name:v`` into ``name``."""
    result = {key: tensor for key, tensor in tensors.items() if not key.endswith(_PARTS)}
    for name in sorted({re.sub(r":.$", "", key) for key in tensors.keys() - result.keys()}):
        keys = [name + part for part in _PARTS]
        if missing := [key for key in keys if key not in tensors]:
            raise PipelineError(f"weights: missing parts of a fused key: {listing(missing)}")
        if name in result:
            raise PipelineError(f"weights: {name!r} is there both fused and in parts")
        shapes = [list(tensors[key].shape) for key in keys]
        if not shapes[0] or not shapes[0] == shapes[1] == shapes[2]:
            raise PipelineError(f"weights: wrong shape: Q, K and V of {name!r} are {shapes}")
        result[name] = torch.cat([tensors[key] for key in keys])
    return result
