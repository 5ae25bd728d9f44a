"""What a pass leaves in the cache: one or more graphs, and its result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from pipeline.core import paging
from pipeline_runtime.generation.rules import MAIN_GRAPH
from pipeline_runtime.signature import TensorSpec

MODEL_FILE = f"{MAIN_GRAPH}.onnx"
WEIGHTS_FILE = f"{MODEL_FILE}.data"
_SMALL_BYTES = 16 * 2**20

Precision = Literal["fp32", "fp16", "int8", "int8+fp16", "int4", "int4+fp16"]


class PassResult(BaseModel, frozen=True):
    """What a pass did and declined to do. A pass that has more to say extends it."""

    declined: str | None = None
    """Why it left the model as it was."""

    def precision(self, before: Precision) -> Precision:
        return before

    def steps(self) -> Iterator[tuple[str, str]]:
        """Yield each step and its outcome, for the report."""
        if self.declined:
            yield "declined", self.declined

    def warnings(self, name: str) -> Iterator[str]:
        """Yield the warnings about this result. ``name`` is the name of the pass."""
        if self.declined:
            yield f"{name} left the model as it was: {self.declined}."

    @property
    def is_exact(self) -> bool:
        """Whether the model is known to compute what it did before the pass."""
        return bool(self.declined)

    @property
    def output_specs(self) -> Sequence[TensorSpec]:
        """The outputs, with the roles that the graph shows. Only the first pass sets them."""
        return ()

    @property
    def may_miss_branches(self) -> bool:
        """Whether a real sample could take a path that the first pass's graph lacks."""
        return False

    @property
    def expected_drop(self) -> float | None:
        """The accuracy that the pass expects to lose, if it keeps answers rather than scores."""
        return None

    @property
    def schemes(self) -> dict[str, str]:
        """The scheme of the input of each layer that the pass quantized."""
        return {}

    @property
    def noise(self) -> dict[str, float]:
        """The rounding noise that it expects at each layer's own output."""
        return {}


@dataclass(frozen=True)
class Artifact:
    name: str
    """The pass that made it."""
    folder: Path
    result: PassResult = field(default_factory=PassResult, compare=False)
    precision: Precision = "fp32"
    graph: str = MAIN_GRAPH
    """The graph that samples are fed to, or that a pass is working on."""
    export: "Artifact | None" = field(default=None, compare=False)
    """The artifact of the first stage, or ``None`` if this is that one."""

    @property
    def key(self) -> str:
        return self.folder.name + ("" if self.graph == MAIN_GRAPH else f" {self.graph}")

    @property
    def graphs(self) -> dict[str, Path]:
        return {file.stem: file for file in sorted(self.folder.glob("*.onnx"))}

    @property
    def model_path(self) -> Path:
        return self.folder / f"{self.graph}.onnx"

    @property
    def worst_case_path(self) -> Path:
        """Where a pass keeps a form of the model that does the most work on every input."""
        return self.folder / f"{MODEL_FILE}.worst"

    @property
    def varies_in_work(self) -> bool:
        """Whether inputs of one shape take different times, by their content."""
        return self.worst_case_path.exists()

    def files_of(self, graph: str) -> list[Path]:
        """Return the graph's file and, for a large graph, the file of its weights."""
        files = (self.folder / f"{graph}.onnx", self.folder / f"{graph}.onnx.data")
        return [file for file in files if file.exists()]

    @property
    def model_files(self) -> list[Path]:
        return [file for graph in self.graphs for file in self.files_of(graph)]

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.model_files)

    @property
    def is_small(self) -> bool:
        """Whether running it many more times costs little."""
        return self.size_bytes <= _SMALL_BYTES

    @property
    def is_large(self) -> bool:
        """Whether it is worked through block by block."""
        return paging.is_large(self.size_bytes)
