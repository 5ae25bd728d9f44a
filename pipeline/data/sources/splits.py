"""One split of a source. Its labels are read first, and then only the chosen rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.labels.matching import Labels, are_classes
from pipeline.data.options import DataOptions
from pipeline.data.rows import RowsView, is_pair
from pipeline.data.sampling import Subset
from pipeline.data.sources.image_columns import ImageColumns
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.columns import LABEL_COLUMNS, find_column, require_column
from pipeline_runtime.signature import Signature

_ROWS_AT_ONCE = 64


class Split(ABC):
    dataset_name: str | None = None
    notes: Sequence[str] = ()
    """What was left out or assumed in reading it, for the report."""
    is_header_in_doubt = False
    """Whether the columns' names could be a sample, and so must stay out of the report."""

    @property
    @abstractmethod
    def columns(self) -> Mapping[str, Any]:
        """Return each column's ``datasets`` feature, or ``None`` where it has none."""

    @abstractmethod
    def _values(self, column: str | None) -> list[Any]:
        """Return a whole column, or ``None`` for each row if no column is named."""

    @abstractmethod
    def take(
        self,
        rows: list[int],
        labels: Labels | None,
        column: str | None,
        images: ImageColumns,
        scratch: Path,
    ) -> Any:
        """Return the rows in this order, with any ``labels`` under ``label`` and ``column``."""

    def fit_to(self, model: Signature, is_for_hook: bool) -> None:  # noqa: B027
        """Prepare the rows for a model, before any other call.

        Some layouts depend on its inputs.
        """

    def with_context(
        self, rows: list[int], role: Subset, model: Signature
    ) -> tuple["Split", list[int]]:
        """Return the split and the rows to take for the drawn ones.

        A query brings its documents.
        """
        return self, rows

    def label_column(
        self, named: str | None, usual_names: Sequence[str] = LABEL_COLUMNS
    ) -> str | None:
        if named:
            return require_column(self.columns, named, "label_column")
        if usual := find_column(self.columns, usual_names):
            return usual
        typed = [
            name for name, kind in self.columns.items() if isinstance(kind, datasets.ClassLabel)
        ]
        if len(typed) > 1:
            raise PipelineError(f"data.label_column: name one of {listing(typed)}")
        return typed[0] if typed else None

    def column_of_classes(self, model: Signature, options: DataOptions) -> str | None:
        """Find the only column that plainly holds the model's classes, whatever its name."""
        inputs = [*model.names, *(options.text_columns or ())]
        found = [
            name
            for name, kind in self.columns.items()
            if isinstance(kind, datasets.Value) and not find_column([name], inputs)
            if are_classes(self.labels(name), model, options)
        ]
        return found[0] if len(found) == 1 < len(self.columns) else None

    def labels(self, column: str | None) -> Labels:
        return Labels(self._values(column), getattr(self.columns.get(column or ""), "names", None))


class _TableSplit(Split):
    """A split whose rows reach hooks as a ``datasets.Dataset``."""

    @abstractmethod
    def _tables(self, rows: np.ndarray) -> Iterator[pa.Table]:
        """Yield the rows, which are in ascending order, a few at a time."""

    def take(
        self,
        rows: list[int],
        labels: Labels | None,
        column: str | None,
        images: ImageColumns,
        scratch: Path,
    ) -> Any:
        ascending, is_kept = np.sort(rows), list[bool]()
        given = next((value for value in labels.values if value is not None), 0) if labels else 0
        number = datasets.Value("float64" if isinstance(np.ravel(given)[0], float) else "int64")
        label_kind = datasets.List(number) if isinstance(given, list) else number
        if labels and labels.names and len(set(labels.names)) == len(labels.names):
            label_kind = datasets.ClassLabel(names=list(labels.names))
        label_kind = (labels and labels.kind) or label_kind
        label_columns = dict.fromkeys([column or "label", "label"] if labels else [], label_kind)
        own = {name: images.feature(kind) for name, kind in self.columns.items()}
        features, file = datasets.Features(own | label_columns), scratch / "rows.arrow"
        schema = features.arrow_schema
        with pa.ipc.new_stream(str(file), schema) as writer:
            for table in self._tables(ascending):
                numbers = ascending[len(is_kept) :][: len(table)].tolist()
                readable = images.readable(table, own, numbers)
                classes = labels and pa.array([labels.values[row] for row in numbers])
                data = {
                    name: classes if name in label_columns else table[name] for name in features
                }
                writer.write_table(pa.table(data).cast(schema).filter(readable))
                is_kept += readable
        if not any(is_kept):
            has_audio = any(isinstance(kind, datasets.Audio) for kind in own.values())
            names = listing(images.skipped, limit=3)
            raise PipelineError(
                f"data: no {'recording' if has_audio else 'image'} can be read: {names}"
            )
        info = datasets.DatasetInfo(features=features, dataset_name="selection")
        dataset, kept = datasets.Dataset.from_file(str(file), info=info), ascending[is_kept]
        order = np.searchsorted(kept, np.compress(np.isin(rows, kept), rows))
        return dataset.select(order, keep_in_memory=True)


class DatasetSplit(_TableSplit):
    def __init__(self, dataset: datasets.Dataset, notes: Sequence[str] = ()) -> None:
        self._dataset, self.dataset_name = dataset.with_format("arrow"), dataset.info.dataset_name
        self.notes = notes

    @property
    def columns(self) -> Mapping[str, Any]:
        return self._dataset.features

    def _values(self, column: str | None) -> list[Any]:
        if column is None:
            return [None] * len(self._dataset)
        return self._dataset.select_columns(column)[:][column].to_pylist()

    def _tables(self, rows: np.ndarray) -> Iterator[pa.Table]:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            yield self._dataset[rows[start : start + _ROWS_AT_ONCE].tolist()]


class StreamSplit(_TableSplit):
    """Read twice: a buffered shuffle of a stream sorted by class would see only a few classes."""

    def __init__(self, stream: datasets.IterableDataset) -> None:
        self._stream, self.dataset_name = stream.with_format("arrow"), stream.info.dataset_name
        self._features = stream.features or datasets.Features.from_arrow_schema(
            next(self._chunks()).schema
        )

    def column_of_classes(self, model: Signature, options: DataOptions) -> None:
        """Look for no such column, since each would take a pass over the whole stream."""

    def _chunks(self) -> Iterator[pa.Table]:
        return self._stream.iter(_ROWS_AT_ONCE)

    @property
    def columns(self) -> Mapping[str, Any]:
        return self._features

    def _values(self, column: str | None) -> list[Any]:
        return [
            value
            for chunk in self._chunks()
            for value in (chunk[column].to_pylist() if column else [None] * len(chunk))
        ]

    def _tables(self, rows: np.ndarray) -> Iterator[pa.Table]:
        return _pick(self._chunks(), rows)


class ParquetSplit(_TableSplit):
    """Fetches the label column, then only the row groups that hold a chosen row."""

    def __init__(
        self, files: Sequence[str], features: datasets.Features | None, name: str | None = None
    ) -> None:
        self._files, self.dataset_name = files, name
        self._features = features or datasets.Features.from_arrow_schema(
            next(self._opened()).schema_arrow
        )

    def _opened(self) -> Iterator[pq.ParquetFile]:
        for name in self._files:
            system, path = fsspec.url_to_fs(name)
            # Reading ahead would download the images that lie between two label chunks.
            with system.open(path, "rb", cache_type="none") as file:
                yield pq.ParquetFile(file)

    @property
    def columns(self) -> Mapping[str, Any]:
        return self._features

    def _values(self, column: str | None) -> list[Any]:
        return [
            value
            for file in self._opened()
            for value in (
                file.read([column])[column].to_pylist()
                if column
                else [None] * file.metadata.num_rows
            )
        ]

    def _tables(self, rows: np.ndarray) -> Iterator[pa.Table]:
        start = 0
        for file in self._opened():
            for group in range(file.num_row_groups):
                end = start + file.metadata.row_group(group).num_rows
                if len(inside := rows[(start <= rows) & (rows < end)]):
                    batches = file.iter_batches(_ROWS_AT_ONCE, row_groups=[group])
                    yield from _pick(map(pa.table, batches), inside - start)
                start = end


def _pick(chunks: Iterable[pa.Table], rows: np.ndarray) -> Iterator[pa.Table]:
    start = 0
    for chunk in chunks:
        if len(inside := rows[(start <= rows) & (rows < start + len(chunk))]):
            yield chunk.take(inside - start)
        start += len(chunk)
        if start > rows[-1]:
            return


class SequenceSplit(Split):
    def __init__(self, rows: Any) -> None:
        self._rows = rows

    @property
    def columns(self) -> Mapping[str, Any]:
        first = self._rows[0] if len(self._rows) else None
        if isinstance(first, Mapping):
            return dict.fromkeys(first)
        return {"label": None} if is_pair(first) else {}

    def _values(self, column: str | None) -> list[Any]:
        if column is None:
            return [None] * len(self._rows)
        rows = (self._rows[index] for index in range(len(self._rows)))
        return [np.squeeze(row[1] if is_pair(row) else row[column]).tolist() for row in rows]

    def take(
        self,
        rows: list[int],
        labels: Labels | None,
        column: str | None,
        images: ImageColumns,
        scratch: Path,
    ) -> Sequence[Any]:
        def chosen(number: int) -> Any:
            row = self._rows[number]
            if labels is None:
                return row
            label = labels.values[number]
            if isinstance(row, Mapping):
                return {**row, column or "label": label, "label": label}
            return (row[0], label) if is_pair(row) else row

        return RowsView(self._rows, chosen, rows)
