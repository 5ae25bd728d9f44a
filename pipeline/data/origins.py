"""Which row of the source each sample came from.

Two runs that preprocess differently have no tensor in common, so they can only be paired by the
rows' own content. A hook may shuffle, skip or split rows and says nothing of it, so the rows that
it reads are logged, and lined up with the samples that it gives.
"""

import hashlib
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pipeline.core.fingerprint import described, digest
from pipeline.data.rows import RowsView, is_pair
from pipeline.data.store import Store, read_lines, write_lines
from pipeline_runtime.batching import Batch
from pipeline_runtime.errors import PipelineError, summary
from pipeline_runtime.modalities.columns import find_column
from pipeline_runtime.preprocessing.sound import Recording

_FILE = "origins.jsonl"
_LONGEST_CAPTION = 300


class Origin(NamedTuple):
    sample: str
    row: str
    """Like ``sample``, a digest of the content."""
    caption: str
    """The row's file name or text."""


def write_origins(folder: Path, rows: Iterable[Sequence[str]]) -> None:
    """Store each sample's origin. ``rows`` has a digest and a caption for each, or is empty."""
    pairs = zip(Store(folder).digests, rows, strict=False)
    write_lines(folder / _FILE, (Origin(sample, *row) for sample, row in pairs))


def read_origins(folder: Path) -> Iterator[Origin]:
    """Yield the stored samples' origins in order, or nothing if a hook hid them."""
    lines = read_lines(folder / _FILE) if (folder / _FILE).exists() else ()
    return (Origin(*line) for line in lines)


class Tracer:
    def __init__(
        self, label_column: str | None, row_count: int, other_label: str | None = None
    ) -> None:
        """``other_label`` is a column that holds the labels where the same rows are evaluated."""
        self._label, self._row_count = label_column or "label", row_count
        self._other_label = other_label
        # Columns, and not an object for each row, because they grow with the data.
        self._read: list[str] = []
        self._labels_read: list[str] = []
        self._read_before_sample = array("q")
        self._classes_given: list[int | None] = []

    def watched(self, rows: Any) -> Any:
        if not hasattr(rows, "with_transform"):
            return RowsView(rows, lambda number: self._logged(rows[number]))
        self._label = find_column(rows.column_names, [self._label]) or self._label
        content = [name for name in rows.column_names if not self._is_label(name)]
        return rows.with_transform(partial(self._log_batch, content))

    def _is_label(self, column: str) -> bool:
        return column in ("label", "labels", self._label, self._other_label)

    def __deepcopy__(self, memo: Any) -> "Tracer":
        """Return this tracer, so that every copy of a dataset's transform logs here."""
        return self

    def _log_batch(self, content: list[str], batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        if batch.keys() >= set(content):
            names = [name for name in batch if name in (*content, "label", self._label)]
            for cells in zip(*(batch[name] for name in names), strict=True):
                self._logged(dict(zip(names, cells, strict=True)))
        return batch

    def _logged(self, row: Any) -> Any:
        content, label = row if is_pair(row) else (row, None)
        cells = [content]
        if isinstance(content, Mapping):
            label = content.get(self._label, content.get("label", label))
            cells = [cell for name, cell in content.items() if not self._is_label(name)]
        # The other cells beside a recording are its path, its transcript and notes.
        cells = [cell for cell in cells if isinstance(cell, Recording)] or cells
        parts = dict.fromkeys(filter(None, map(_caption, cells)))
        caption = " · ".join(parts)[:_LONGEST_CAPTION]
        self._read.append(f"{digest([*map(_content, cells)])} {caption}")
        self._labels_read.append(sys.intern(_text(label)))
        return row

    def noted(self, samples: Iterable[Batch]) -> Iterator[Batch]:
        for sample in samples:
            self._read_before_sample.append(len(self._read))
            (label,) = sample.labels
            self._classes_given.append(label if isinstance(label, int) else None)
            yield sample

    @property
    def has_read(self) -> bool:
        return bool(self._read)

    def last_row(self) -> str:
        """Name the last row read, for the message of a hook that raised before it gave a sample."""
        return f", row {len(self._read) - 1}{self._named(-1)}" if self._read else ""

    def next_sample(self) -> str:
        """Name the sample that is due next, for the message of a hook that failed to give it."""
        counts, read = self._read_before_sample, len(self._read)
        number = len(counts)
        if not read >= self._row_count > number or read != (counts or [self._row_count])[0]:
            return f"sample {number}{self._named(-1) if read else ''}"
        # The hook collected its samples first.
        name = self._named(number - self._row_count)
        return f"sample {number}{name and name + ' if it kept the order of its rows'}"

    def _named(self, index: int) -> str:
        caption = self._read[index].partition(" ")[2]
        return f", {caption!r:.80}" if caption else ""

    def origins(self) -> Iterator[Sequence[str]]:
        """Yield each sample's row digest and caption, or nothing if the rows cannot be lined up."""
        return (self._read[index].split(" ", 1) for index in self._lined_up())

    def labels_read(self) -> list[str]:
        """Return the label of each sample's row as text, where ``origins`` knows the row."""
        return [self._labels_read[index] for index in self._lined_up()]

    def _lined_up(self) -> Sequence[int]:
        counts, read, given = self._read_before_sample, len(self._read), self._classes_given
        gaps = {after - before for before, after in pairwise(counts)}
        rows: Sequence[int]
        if counts[0] and (0 not in gaps or gaps == {0, 1}):
            # Each sample came straight after its row.
            rows = array("q", (count - 1 for count in counts))
        elif len(counts) == self._row_count <= read and len(set(given) - {None}) > 1:
            # The hook collected its samples first. The classes show whether it kept their order.
            rows = range(read - self._row_count, read)
        else:
            return ()
        # A hook may renumber the classes, but rows of one class must stay in one.
        labels = zip((self._labels_read[row] for row in rows), given, strict=True)
        renumbered = {(old, new) for old, new in labels if old != "None" and new is not None}
        return rows if len(dict(renumbered)) == len(renumbered) else ()


def _text(label: Any) -> str:
    if isinstance(label, Image.Image) or prod(getattr(label, "shape", ())) > 1:
        return "None"  # a mask is no class, and as text it would fill the memory
    return str(np.squeeze(label).tolist() if hasattr(label, "shape") else label)


def _content(cell: Any) -> Any:
    if isinstance(cell, Recording):
        return cell.digest
    if not isinstance(cell, Image.Image):
        return described(cell)
    try:
        return [cell.size, hashlib.sha256(cell.tobytes()).hexdigest()]
    except OSError as error:
        # A dataset hook opened it, and Pillow decodes late.
        raise PipelineError(f"cannot read the image {_caption(cell)}: {summary(error)}") from error


def _caption(cell: Any) -> str:
    if isinstance(cell, Recording):
        return Path(cell).name
    if isinstance(cell, Image.Image):
        return Path(str(getattr(cell, "filename", ""))).name
    if isinstance(cell, list) and all(isinstance(word, str) for word in cell):
        return " ".join(cell)
    # A long context would otherwise crowd out its question.
    return cell[: _LONGEST_CAPTION // 2] if isinstance(cell, str) else ""
