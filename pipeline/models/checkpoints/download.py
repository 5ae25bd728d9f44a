"""A checkpoint at a URL, kept in the cache under its checksum."""

from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from pipeline.core.cache import Cache
from pipeline.core.errors import PipelineError, summary
from pipeline.core.progress import step
from pipeline.models.checkpoints.files import checksum, verify

_FILE = "checkpoint"
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 2**20


def download(url: str, sha256: str, cache: Cache) -> Path:
    return cache.entry("weights", sha256, lambda draft: _fetch(url, sha256, draft)) / _FILE


def _fetch(url: str, sha256: str, folder: Path) -> None:
    name = url.partition("?")[0]  # a signed URL keeps its secret in the query
    with step(f"Downloading {name}"), (folder / _FILE).open("wb") as file:
        file.writelines(_chunks(url, name))
    verify(name, checksum(folder / _FILE), sha256)


def _chunks(url: str, name: str) -> Iterator[bytes]:
    """Apart from the writing, so that a full disk is not blamed on the server."""
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            while chunk := response.read(_CHUNK_BYTES):
                yield chunk
            if response.length:
                raise ConnectionError(f"the server stopped {response.length} bytes early")
    except (OSError, HTTPException, ValueError) as error:
        raise PipelineError(f"weights: cannot download {name}: {summary(error)}") from error
