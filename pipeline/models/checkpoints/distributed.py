"""Assembling whole tensors from a torch.distributed.checkpoint folder, in one process."""

import pickle
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from pipeline.models.checkpoints.files import require_shards
from pipeline.models.checkpoints.keys import model_state
from pipeline_runtime.errors import PipelineError, summary

_RECORDS = {
    "torch": {"Size", *(name for name, item in vars(torch).items() if type(item) is torch.dtype)},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath"):
            return PurePosixPath  # where the checkpoint was saved, which nothing reads
        if name not in _RECORDS.get(module, ()):
            wanted = f"{module}.{name}"
            raise pickle.UnpicklingError(f"it needs pickled code ({wanted!r}), which is never run")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """A reader that restricts the index's unpickler, which torch's own does not."""

    def __init__(self, index: Path) -> None:
        super().__init__(index.parent)
        with index.open("rb") as file:
            self.metadata = _RecordsOnly(file).load()

    def read_metadata(self) -> Any:
        return self.metadata


def read_distributed(index: Path, shards: list[Path]) -> dict[str, Any]:
    reader = _Reader(index)
    metadata = reader.metadata
    require_shards(index, [part.relative_path for part in metadata.storage_data.values()], shards)
    stored_as = model_state(_nested_tensor_names(metadata), str)
    tensors = {key: _blank(key, metadata.state_dict_metadata[key]) for key in stored_as.values()}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(tensors, storage_reader=reader, no_dist=True)
    except dcp.CheckpointException as error:
        cause = error.failures[0][0]
        # As for a single file, torch's advice about a refused pickle is not passed on.
        detail = "not plain tensors" if type(cause) is pickle.UnpicklingError else summary(cause)
        raise PipelineError(
            f"weights: a shard in {index.parent} is truncated or damaged ({detail})"
        ) from error
    return {name: tensors[key] for name, key in stored_as.items()}


def _nested_tensor_names(metadata: Any) -> dict[Any, Any]:
    """Return the mapping that was saved, with each tensor's stored name in its place."""
    root: dict[Any, Any] = {}
    for key, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, dcp.TensorStorageMetadata):
            *parents, leaf = (metadata.planner_data or {}).get(key, [key])
            branch = root
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[leaf] = key
    return root


def _blank(key: str, entry: Any) -> Any:
    # torch would leave the part that no shard covers as it found it.
    if sum(chunk.sizes.numel() for chunk in entry.chunks) != entry.size.numel():
        raise PipelineError(f"weights: the shards do not cover all of {key!r}")
    return torch.zeros(entry.size, dtype=entry.properties.dtype)
