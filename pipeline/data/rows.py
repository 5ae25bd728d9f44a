"""A view of rows that still has the methods of the user's own class."""

from collections.abc import Callable, Sequence
from typing import Any


class RowsView(Sequence[Any]):
    def __init__(
        self, rows: Any, read: Callable[[int], Any], numbers: Sequence[int] | None = None
    ) -> None:
        self._rows, self._read = rows, read
        self._numbers = range(len(rows)) if numbers is None else numbers

    def __getattr__(self, name: str) -> Any:
        """Pass on the rows' own attributes, since a hook may look for ``collate_fn``."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._rows, name)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return RowsView(self._rows, self._read, self._numbers[index])
        return self._read(self._numbers[index])


def is_pair(row: Any) -> bool:
    return isinstance(row, tuple) and len(row) == 2
