"""Which files make up a checkpoint, and whether they are the expected ones."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.core.cache import read_json
from pipeline.core.errors import PipelineError, listing, summary

DISTRIBUTED_INDEX = ".metadata"
_PRETRAINED_NAMES = ("model.safetensors", "pytorch_model.bin")


@contextmanager
def reading(name: object) -> Iterator[None]:
    """A damaged file can make a parser raise any kind of error."""
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        raise PipelineError(f"weights: cannot read {name}: {summary(error)}") from error


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify(name: object, found: str, expected: str | None) -> None:
    if expected and found != expected:
        raise PipelineError(f"weights: the sha256 of {name} is {found}, not {expected}")


def files_in_folder(folder: Path) -> list[Path]:
    if (folder / DISTRIBUTED_INDEX).is_file():
        return [folder / DISTRIBUTED_INDEX, *sorted(folder.glob("*.distcp"))]
    for name in _PRETRAINED_NAMES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            with reading(index):
                shards = sorted(set(map(str, read_json(index)["weight_map"].values())))
            require_shards(index, shards, list(folder.iterdir()))
            return [folder / shard for shard in shards]
    expected = listing([*_PRETRAINED_NAMES, DISTRIBUTED_INDEX])
    raise PipelineError(f"weights: {folder} holds none of {expected}, nor an index of shards")


def require_shards(index: Path, names: list[str], files: list[Path]) -> None:
    """Matching by name also keeps an index from pointing outside its folder."""
    if absent := sorted(set(names) - {file.name for file in files}):
        raise PipelineError(f"weights: {index} lists shards not in its folder: {listing(absent)}")
