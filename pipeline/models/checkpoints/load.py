"""Matching tensors to a module's keys. Every check comes before the first copy."""

from collections import defaultdict
from typing import Any

import torch

from pipeline.models.checkpoints.fused import fuse_qkv, vit_to_timm
from pipeline.models.checkpoints.keys import apply_rules, renamed, without_wrapping
from pipeline.models.configs import ONLY_FOR_TRAINING
from pipeline_runtime.errors import PipelineError, listing

_SHOWN = 4


def load_tensors(tensors: dict[str, Any], key_map: dict[str, str | None], module: Any) -> None:
    state = module.state_dict(keep_vars=True)
    known = dict(module.named_buffers(remove_duplicate=False)) | state
    tensors = renamed(tensors, lambda key: apply_rules(without_wrapping(key, known), key_map))
    _require_values(tensors, "the checkpoint")
    _require_values(state, "the model")
    if tensors.keys() - known.keys():
        tensors = fuse_qkv(_built_in_mapping(tensors, module, known))
    # Older files hold buffers that today's models compute for themselves.
    computed = {key for key in tensors if key in known or key.endswith(".position_ids")}
    tensors = {key: item for key, item in tensors.items() if key in state or key not in computed}
    # And they predate BatchNorm's counter, which inference does not read.
    unread = {key: item for key, item in state.items() if key.endswith(ONLY_FOR_TRAINING)}
    tensors = unread | tensors | _tied(tensors, state)
    _require_fit(tensors, state)
    module.load_state_dict(tensors)


def _built_in_mapping(tensors: dict[str, Any], module: Any, known: Any) -> dict[str, Any]:
    # Not isinstance, which would import transformers for every model.
    if hasattr(module, "base_model_prefix"):
        from pipeline.models.checkpoints.hub_format import from_hub_format

        return from_hub_format(tensors, module, known)
    return vit_to_timm(tensors, module, known)


def _require_values(tensors: dict[str, Any], owner: str) -> None:
    hollow = [
        key
        for key, item in tensors.items()
        if torch.is_tensor(item) and (item.is_meta or item.layout != torch.strided)
    ]
    if hollow:
        raise PipelineError(f"weights: {owner} has meta or sparse tensors: {listing(hollow)}")


def _tied(tensors: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """Return each tied tensor under all of its names, since safetensors stores it only once."""
    aliases = defaultdict(list)
    for key, item in state.items():
        aliases[id(item)].append(key)
    result: dict[str, Any] = {}
    for keys in aliases.values():
        if stored := [key for key in keys if key in tensors]:
            first = tensors[stored[0]]
            if not all(torch.equal(first, tensors[key]) for key in stored[1:]):
                raise PipelineError(f"weights: the model ties {listing(stored)}, but they differ")
            result |= dict.fromkeys(keys, first)
    return result


def _require_fit(tensors: dict[str, Any], state: dict[str, Any]) -> None:
    problems = []
    if missing := [key for key in state if key not in tensors]:
        problems.append(f"missing keys {listing(missing, _SHOWN)}")
    if left_over := sorted(tensors.keys() - state.keys()):
        problems.append(
            f"left-over keys {listing(left_over, _SHOWN)} (key_map can rename or drop them)"
        )
    misfits = [
        f"{key!r} {problem}"
        for key, target in state.items()
        if key in tensors and (problem := _misfit(tensors[key], target))
    ]
    if misfits:
        more = f", and {len(misfits) - 1} more do not fit" if misfits[1:] else ""
        problems.append(misfits[0] + more)
    if problems:
        raise PipelineError(f"weights do not fit the model: {'; '.join(problems)}")


def _misfit(tensor: Any, target: Any) -> str | None:
    if tensor.shape != target.shape:
        return f"has shape {list(tensor.shape)} instead of {list(target.shape)}"
    # Casting a quantized checkpoint's integers would succeed and mean nothing.
    if tensor.is_floating_point() != target.is_floating_point() or tensor.is_quantized:
        return f"has type {tensor.dtype} instead of {target.dtype}"
    return None
