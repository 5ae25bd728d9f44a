"""Reading a checkpoint's tensors without running any code that it holds."""

import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors.torch import load_file

from pipeline.models.checkpoints.files import DISTRIBUTED_INDEX, reading
from pipeline.models.checkpoints.keys import model_state
from pipeline_runtime.errors import PipelineError, listing


def read_tensors(files: list[Path]) -> dict[str, Any]:
    if files and files[0].name == DISTRIBUTED_INDEX:
        from pipeline.models.checkpoints.distributed import read_distributed

        with reading(files[0].parent):
            return read_distributed(files[0], files[1:])
    tensors: dict[str, Any] = {}
    for path in files:
        with reading(path):
            shard = load_file(path) if _is_safetensors(path) else _read_pickle(path)
        if repeated := sorted(tensors.keys() & shard.keys()):
            raise PipelineError(f"weights: {path} repeats another shard's {listing(repeated)}")
        tensors |= shard
    return tensors


def _is_safetensors(path: Path) -> bool:
    """Tell by the content whether a file is safetensors, since a URL need not have a suffix."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def _read_pickle(path: Path) -> dict[str, Any]:
    try:
        # Training scripts, timm's among them, save their arguments next to the weights.
        with torch.serialization.safe_globals([Namespace]), path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        # torch's own message advises turning the protection off.
        if code := re.search(r"GLOBAL (\S+)", str(error)):
            raise PipelineError(
                f"weights: {path} needs pickled code ({code[1]}), which is never run. "
                "Save the model's state_dict() instead."
            ) from error
        raise PipelineError(
            f"weights: {path} is neither safetensors nor a PyTorch file of plain tensors"
        ) from error
    except (RuntimeError, OSError, EOFError) as error:
        raise PipelineError(
            f"weights: {path} is truncated, or is not a state dict that torch.save wrote"
        ) from error
    if not isinstance(content, Mapping):
        raise PipelineError(f"weights: {path} holds a {type(content).__name__}, not a state dict")
    return model_state(content, torch.Tensor)
