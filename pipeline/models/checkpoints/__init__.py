"""Finding the weights that a recipe names, and loading them into a module."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.cache import Cache
from pipeline.core.errors import PipelineError
from pipeline.core.fingerprint import code_digest, content_digest, digest
from pipeline.models.checkpoints.download import download
from pipeline.models.checkpoints.files import (
    DISTRIBUTED_INDEX,
    checksum,
    files_in_folder,
    reading,
    verify,
)
from pipeline.models.checkpoints.options import WeightsOptions


@dataclass(frozen=True)
class Checkpoint:
    files: list[Path]
    key_map: dict[str, str | None]
    fingerprint: str
    """Covers the files' content, the key map and the code that applies it."""

    def load_into(self, module: Any) -> None:
        """Replace all of the module's weights, or raise and change none."""
        from pipeline.models.checkpoints.load import load_tensors
        from pipeline.models.checkpoints.read import read_tensors

        load_tensors(read_tensors(self.files), self.key_map, module)


def find_checkpoint(options: WeightsOptions, cache: Cache) -> Checkpoint:
    if options.is_url:
        assert options.sha256
        files, content = [download(options.source, options.sha256, cache)], options.sha256
    else:
        with reading(options.source):
            files, content = _local_files(Path(options.source), options.sha256)
    # A list, because the order of the rules matters and a digest sorts mappings.
    rules = list(options.key_map.items())
    return Checkpoint(files, options.key_map, digest([content, rules, code_digest()]))


def _local_files(path: Path, sha256: str | None) -> tuple[list[Path], str]:
    if path.is_file() and (path.name == DISTRIBUTED_INDEX or path.name.endswith(".index.json")):
        raise PipelineError(f"weights: {path} only lists the shards. Name its folder instead.")
    if path.is_file():
        content = checksum(path)
        verify(path, content, sha256)
        return [path], content
    if not path.exists():
        raise PipelineError(f"weights: {path} does not exist")
    if sha256:
        raise PipelineError(f"weights: sha256 checks one file, but {path} is a folder")
    files = files_in_folder(path)
    return files, content_digest(files)
