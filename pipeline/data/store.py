"""Batches of arrays on disk, read one at a time so that memory stays flat."""

import hashlib
import json
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pipeline.core.fingerprint import digest
from pipeline_runtime.batching import Arrays, Batch

_ARRAYS, _INDEX = "arrays.bin", "index.jsonl"
_ARRAY_LABEL = "pipeline/array"
# A dict for each would take ten times the memory.
_RECORD = np.dtype(
    [("layout", "O"), ("labels", "O"), ("number", "i4"), ("offset", "i8"), ("digest", "S32")]
)


@dataclass(frozen=True)
class _Layout:
    """Describes the arrays of all the batches in one folder that have the same shapes."""

    folder: Path
    arrays: list[tuple[str, str, list[int]]]


@dataclass(frozen=True, slots=True, repr=False)
class StoredArray:
    """A label that stays on disk until NumPy asks for it, such as a mask."""

    file: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    length: int
    digest: str

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            content = bytearray(zlib.decompress(file.read(self.length)))
        return np.asarray(np.frombuffer(content, self.dtype).reshape(self.shape), dtype)

    def __repr__(self) -> str:
        """Name the content and not the file, since cache keys hold this."""
        return f"array {self.digest}"


def _written_label(label: Any, file: BinaryIO) -> Any:
    """Return a label as the index holds it. An array goes to the end of the file."""
    if not isinstance(label, np.ndarray | StoredArray):
        return label
    array, offset = np.asarray(label), file.tell()
    length = file.write(zlib.compress(array.tobytes(), 1))
    content = arrays_digest({"": array})
    return {_ARRAY_LABEL: [array.dtype.str, array.shape, offset, length, content]}


def _read_label(label: Any, file: Path) -> Any:
    if not (isinstance(label, dict) and _ARRAY_LABEL in label):
        return label
    dtype, shape, *rest = label[_ARRAY_LABEL]
    return StoredArray(file, np.dtype(dtype), tuple(shape), *rest)


def arrays_digest(arrays: Arrays) -> str:
    content = hashlib.sha256()
    for name, array in arrays.items():
        content.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return content.hexdigest()[:32]


def write_lines(path: Path, rows: Iterable[Any]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def read_lines(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def write_batches(folder: Path, batches: Iterable[Batch]) -> None:
    def written(batch: Batch) -> list[Any]:
        offset = file.tell()
        file.writelines(array.tobytes() for array in batch.arrays.values())
        layout = [(name, array.dtype.str, array.shape) for name, array in batch.arrays.items()]
        labels = [_written_label(label, file) for label in batch.labels]
        return [layout, labels, offset, arrays_digest(batch.arrays)]

    with (folder / _ARRAYS).open("wb") as file:
        write_lines(folder / _INDEX, map(written, batches))


def relabel(folder: Path, change: Callable[[Any], Any]) -> None:
    """Replace each label but ``None``."""

    def changed(label: Any) -> Any:
        label = _read_label(label, folder / _ARRAYS)
        return None if label is None else _written_label(change(label), file)

    old = (folder / _INDEX).rename(folder / "unmapped.jsonl")
    with (folder / _ARRAYS).open("ab") as file:
        rows = ([layout, [*map(changed, own)], *rest] for layout, own, *rest in read_lines(old))
        write_lines(folder / _INDEX, rows)
    old.unlink()


def _records_in(folder: Path) -> Iterator[tuple[Any, ...]]:
    layouts: dict[str, _Layout] = {}
    file = folder / _ARRAYS
    for number, (arrays, labels, offset, content) in enumerate(read_lines(folder / _INDEX)):
        layout = layouts.setdefault(str(arrays), _Layout(folder, arrays))
        yield layout, tuple(_read_label(x, file) for x in labels), number, offset, content


def _read(file: BinaryIO, record: np.void) -> Batch:
    file.seek(record["offset"])
    arrays = {}
    for name, dtype, shape in record["layout"].arrays:
        size = np.dtype(dtype).itemsize * prod(shape)
        arrays[name] = np.frombuffer(bytearray(file.read(size)), dtype).reshape(shape)
    return Batch(arrays, list(record["labels"]))


class Store(Sequence[Batch]):
    def __init__(self, *folders: Path) -> None:
        records = (record for folder in folders for record in _records_in(folder))
        self._records: np.ndarray = np.fromiter(records, _RECORD)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        record = self._records[index]
        with (record["layout"].folder / _ARRAYS).open("rb") as file:
            return _read(file, record)

    def __iter__(self) -> Iterator[Batch]:
        for folder, records in groupby(self._records, lambda record: record["layout"].folder):
            with (folder / _ARRAYS).open("rb") as file:
                yield from (_read(file, record) for record in records)

    def shapes(self) -> Iterator[dict[str, tuple[int, ...]]]:
        """Yield the shapes of each batch's arrays, without reading them."""
        return (
            {name: tuple(shape) for name, _, shape in x.arrays} for x in self._records["layout"]
        )

    @property
    def sizes(self) -> list[int]:
        """Return the number of samples in each batch."""
        return [len(labels) for labels in self._records["labels"]]

    @property
    def labels(self) -> list[Any]:
        return [label for labels in self._records["labels"] for label in labels]

    @property
    def digests(self) -> list[str]:
        return [content.decode() for content in self._records["digest"]]

    @property
    def fingerprint(self) -> str:
        """Digest the arrays' content and order, however they were made."""
        return digest(self.digests)

    def locate(self, sample: int) -> tuple[Path, int]:
        """Return the folder that holds a sample, and the number of its batch there."""
        ends = np.cumsum(self.sizes)
        record = self._records[np.searchsorted(ends, sample, side="right")]
        return record["layout"].folder, int(record["number"])

    def without(self, digests: Collection[str]) -> "Store":
        kept = (content.decode() not in digests for content in self._records["digest"])
        return self._only(self._records[np.fromiter(kept, bool)])

    def part(self, window: slice | list[int]) -> "Store":
        return self._only(self._records[window])

    @property
    def folders(self) -> set[Path]:
        return {layout.folder for layout in self._records["layout"]}

    def moved(self, old_root: Path, new_root: Path) -> "Store":
        records = self._records.copy()
        records["layout"] = [
            replace(layout, folder=new_root / layout.folder.relative_to(old_root))
            for layout in records["layout"]
        ]
        return self._only(records)

    def _only(self, records: np.ndarray) -> "Store":
        store = Store()
        store._records = records
        return store
