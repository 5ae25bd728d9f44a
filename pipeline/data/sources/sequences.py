"""Rows that are Python objects, which hooks get as they are: dicts or ``(inputs, label)`` pairs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.labels.matching import Labels
from pipeline.data.rows import RowsView, is_pair
from pipeline.data.sources.image_columns import ImageColumns
from pipeline.data.sources.splits import Split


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
