"""An ``.npz`` file as rows, read one at a time."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import PipelineError, summary
from pipeline.data.sources.sequences import SequenceSplit


class NpzSplit(SequenceSplit):
    def __init__(self, path: Path, scratch: Path) -> None:
        super().__init__(_Rows(path, scratch))

    def _values(self, column: str | None) -> list[Any]:
        if column is None:
            return super()._values(None)
        return [np.squeeze(label).tolist() for label in np.load(self._rows.files[column])]


class _Rows(Sequence[dict[str, np.ndarray]]):
    def __init__(self, path: Path, scratch: Path) -> None:
        try:
            # NumPy can map a .npy file into memory, but not a member of an archive.
            with zipfile.ZipFile(path) as archive:
                self.files = {
                    member.removesuffix(".npy"): archive.extract(member, scratch / path.name)
                    for member in archive.namelist()
                }
            shapes = {name: np.load(file, mmap_mode="r").shape for name, file in self.files.items()}
        except (zipfile.BadZipFile, ValueError) as error:
            raise PipelineError(f"data: cannot read {path} as arrays: {summary(error)}") from error
        if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
            raise PipelineError(
                f"data: the arrays in {path} must all have their samples on axis 0, "
                f"but their shapes are {shapes}"
            )
        self._length: int = next(iter(shapes.values()))[0]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        # A mapping that stayed open would keep every row read so far in memory.
        return {n: np.array(np.load(file, mmap_mode="r")[index]) for n, file in self.files.items()}
