"""An immutable model folder in the cache."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.cache import read_json

MODEL_FILE = "model.onnx"
WEIGHTS_FILE = f"{MODEL_FILE}.data"
DETAILS_FILE = "details.json"

_SMALL_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Artifact:
    name: str
    """The pass that made it."""
    folder: Path

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def model_path(self) -> Path:
        return self.folder / MODEL_FILE

    @property
    def model_files(self) -> list[Path]:
        """The graph and, for a large model, its weights."""
        weights = self.folder / WEIGHTS_FILE
        return [self.model_path, weights] if weights.exists() else [self.model_path]

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.model_files)

    @property
    def is_small(self) -> bool:
        """Whether running it many more times costs little."""
        return self.size_bytes <= _SMALL_BYTES

    @property
    def details(self) -> dict[str, Any]:
        """What the pass did and declined to do."""
        return read_json(self.folder / DETAILS_FILE)
