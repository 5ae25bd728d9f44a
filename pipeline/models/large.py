"""Widening a large checkpoint to float32 tensor by tensor, into files."""

from math import prod
from pathlib import Path
from typing import Any

from safetensors import safe_open

from pipeline.core.paging import in_file, is_worth_paging, page_out
from pipeline.models.configs import loading, read_config

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def _files(folder: Path) -> list[Path]:
    """Return the safetensors files that transformers would read, which may be none."""
    if (folder / _WHOLE).is_file():
        return [folder / _WHOLE]
    index = read_config(folder / _INDEX) if (folder / _INDEX).is_file() else {}
    return [folder / name for name in sorted({*index.get("weight_map", {}).values()})]


def float32_bytes(name: str, folder: Path) -> int:
    """Return the size of a folder's safetensors as float32, from their headers alone."""
    count = 0
    with loading(name):
        for file in _files(folder):
            with safe_open(file, "numpy") as saved:
                count += sum(prod(saved.get_slice(key).get_shape()) for key in saved.offset_keys())
    return 4 * count


def paged_weights(folder: Path) -> dict[str, Any]:
    import torch

    weights = {}
    for file in _files(folder):
        with safe_open(file, "pt") as saved:
            keys = saved.offset_keys()
        for key in keys:
            # Opened anew, since a file keeps the pages that have been read until it is closed.
            with safe_open(file, "pt") as saved:
                tensor = saved.get_tensor(key)
            tensor = tensor.float() if tensor.is_floating_point() else tensor
            is_paged = is_worth_paging(tensor.nbytes)
            weights[key] = torch.from_numpy(in_file(tensor.numpy())) if is_paged else tensor.clone()
    return weights


def page_out_after_layers(module: Any) -> None:
    for layer in module.modules():
        if any(is_worth_paging(weight.nbytes) for weight in layer.parameters(recurse=False)):
            layer.register_forward_hook(lambda *_: page_out())
