"""Finding the weights that a recipe names, and loading them into a module."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.cache import Cache
from pipeline.core.fingerprint import code_digest, digest
from pipeline.models.checkpoints.files import download, local_files, reading
from pipeline.models.checkpoints.keys import apply_rules, renamed, without_wrapping
from pipeline.models.checkpoints.options import WeightsOptions


@dataclass(frozen=True)
class Checkpoint:
    files: list[Path]
    key_map: dict[str, str | None]
    fingerprint: str
    """A digest of the files' content, the key map and the code that applies it."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the tensors' shapes, under the keys that the key map gives."""
        from pipeline.models.checkpoints.read import read_tensors

        tensors = read_tensors(self.files)
        mapped = renamed(tensors, lambda key: apply_rules(without_wrapping(key, ()), self.key_map))
        return {key: tuple(tensor.shape) for key, tensor in mapped.items()}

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
            files, content = local_files(Path(options.source), options.sha256)
    # A list, because the order of the rules matters and a digest sorts mappings.
    rules = list(options.key_map.items())
    return Checkpoint(files, options.key_map, digest([content, rules, code_digest()]))
