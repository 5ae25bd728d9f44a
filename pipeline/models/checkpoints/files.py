"""Which files make up a checkpoint, here or at a URL, and whether they are the expected ones."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from pipeline.core.cache import Cache, read_json
from pipeline.core.fingerprint import checksum, content_digest
from pipeline.core.progress import step
from pipeline_runtime.errors import PipelineError, failing_as, listing

DISTRIBUTED_INDEX = ".metadata"
_PRETRAINED_NAMES = ("model.safetensors", "pytorch_model.bin")
_DOWNLOADED = "checkpoint"
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 2**20


def reading(name: object) -> AbstractContextManager[None]:
    """Report any error as an unreadable file, since a parser may raise any kind for one."""
    return failing_as(f"weights: cannot read {name}")


def _verify(name: object, found: str, expected: str | None) -> None:
    if expected and found != expected:
        raise PipelineError(f"weights: the sha256 of {name} is {found}, not {expected}")


def _files_in_folder(folder: Path) -> list[Path]:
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
    """Refuse an index that lists missing shards. Matching by name keeps it inside its folder."""
    if absent := sorted(set(names) - {file.name for file in files}):
        raise PipelineError(f"weights: {index} lists shards not in its folder: {listing(absent)}")


def local_files(path: Path, sha256: str | None) -> tuple[list[Path], str]:
    if path.is_file() and (path.name == DISTRIBUTED_INDEX or path.name.endswith(".index.json")):
        raise PipelineError(f"weights: {path} only lists the shards. Name its folder instead.")
    if path.is_file():
        content = checksum(path)
        _verify(path, content, sha256)
        return [path], content
    if not path.exists():
        raise PipelineError(f"weights: {path} does not exist")
    if sha256:
        raise PipelineError(f"weights: sha256 checks one file, but {path} is a folder")
    files = _files_in_folder(path)
    return files, content_digest(files)


def download(url: str, sha256: str, cache: Cache) -> Path:
    """Download a file into the cache, under its checksum, and return its path."""
    return cache.entry("weights", sha256, lambda draft: _fetch(url, sha256, draft)) / _DOWNLOADED


def _fetch(url: str, sha256: str, folder: Path) -> None:
    name = url.partition("?")[0]  # a signed URL keeps its secret in the query
    with step(f"Downloading {name}"), (folder / _DOWNLOADED).open("wb") as file:
        file.writelines(_chunks(url, name))
    _verify(name, checksum(folder / _DOWNLOADED), sha256)


def _chunks(url: str, name: str) -> Iterator[bytes]:
    """Yield the download in chunks. The caller writes them, so a full disk is no server error."""
    failing = failing_as(f"weights: cannot download {name}", (OSError, HTTPException, ValueError))
    with failing, urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        while chunk := response.read(_CHUNK_BYTES):
            yield chunk
        if response.length:
            raise ConnectionError(f"the server stopped {response.length} bytes early")
