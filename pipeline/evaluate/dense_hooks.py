"""Calling a metric hook on predictions and labels that may be too large for memory.

The hook gets all the samples at once, mapped from a file. A thousand resamples of masks would take
hours, so the interval is the jackknife's: the hook is called again without each of some groups.
"""

from collections.abc import Iterable
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from pipeline.data.store import StoredArray
from pipeline.evaluate.hooks import metric_value
from pipeline.hooks.hook import Hook
from pipeline.tasks.scores import Statistic, objects

_GROUPS = 20
_LABELS_THAT_FLIP = 64


class _Column:
    """Holds a value for each sample. Arrays are in a file, twice over, so that any run of samples
    that wraps around the end is one stretch of it."""

    def __init__(self, file: Path) -> None:
        self._file, self._size = file, 0
        self._items: list[Any] = []
        file.touch()

    def __len__(self) -> int:
        return len(self._items)

    def add(self, value: Any) -> None:
        if isinstance(value, np.ndarray | StoredArray) and (value := np.asarray(value)).size:
            with self._file.open("ab") as file:
                file.write(value.tobytes())
            value, self._size = (
                _Place(self._size, value.dtype, value.shape),
                self._size + value.nbytes,
            )
        self._items.append(value)

    def finish(self) -> None:
        with self._file.open("rb") as start, self._file.open("ab") as end:
            for done in range(0, self._size, 2**20):
                end.write(start.read(min(2**20, self._size - done)))

    @property
    def can_flip(self) -> bool:
        """Whether a sample has a few whole numbers or a text, and so is right or wrong at once."""
        item = self._items[0]
        if isinstance(item, _Place):
            return item.dtype.kind != "f" and prod(item.shape) < _LABELS_THAT_FLIP
        return not isinstance(item, float | np.floating)

    def run(self, start: int, count: int) -> np.ndarray:
        """Return ``count`` samples from ``start`` on, stacked or else as objects."""
        # The hook may work in place, which this keeps from the file.
        content: Any = np.memmap(self._file, np.uint8, "c") if self._size else None
        turns = (divmod(index, len(self)) for index in range(start, start + count))
        items = [
            x._replace(offset=x.offset + turn * self._size) if isinstance(x, _Place) else x
            for turn, x in ((turn, self._items[index]) for turn, index in turns)
        ]
        forms = {x[1:] if isinstance(x, _Place) else np.isscalar(x) for x in self._items}
        if forms == {True}:
            return np.array(items)
        if len(forms) == 1 and isinstance(head := items[0], _Place):
            return np.ndarray((count, *head.shape), head.dtype, content, head.offset)
        return objects(
            [
                np.ndarray(x.shape, x.dtype, content, x.offset) if isinstance(x, _Place) else x
                for x in items
            ]
        )


class _Place(NamedTuple):
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]


def dense_statistics(
    hooks: Iterable[Hook], pairs: Iterable[tuple[Any, Any]], is_reference: bool
) -> dict[str, Statistic]:
    """Return each hook's statistic on the pairs of a prediction and a label that have a label."""
    with TemporaryDirectory(prefix="pipeline-", ignore_cleanup_errors=True) as folder:
        columns = said, meant = _Column(Path(folder, "said")), _Column(Path(folder, "meant"))
        for prediction, label in pairs:
            if label is not None:
                said.add(prediction)
                meant.add(label)
        if not len(said):
            return {}
        for column in columns:
            column.finish()
        return {hook.name: _jackknife(hook, said, meant, is_reference) for hook in hooks}


def _jackknife(hook: Hook, said: _Column, meant: _Column, is_reference: bool) -> Statistic:
    """Return a mean over the samples that has the hook's value and the jackknife's variance."""
    n = len(said)

    def measure(start: int, count: int) -> float:
        arrays = said.run(start, count), meant.run(start, count)
        return metric_value(hook, *arrays, {}, n, count == n, is_reference)

    value, shifts = measure(0, n), np.zeros(n)
    if (groups := min(n, _GROUPS)) > 1:
        ends = np.linspace(0, n, groups + 1).round().astype(int)
        sizes = np.diff(ends)
        without = np.array(
            [measure(end, n - size) for end, size in zip(ends[1:], sizes, strict=True)]
        )
        without = np.where(np.isnan(without), value, without)
        # Few groups give the variance only roughly, which Student's t allows for.
        widening = stdtrit(groups - 1, 0.975) / ndtri(0.975)
        each = (without.mean() - without) * np.sqrt(n * (groups - 1)) * widening
        shifts = np.repeat(each, sizes)
    kind: Any = "stepped" if meant.can_flip else "smooth"
    return Statistic(np.mean, value + shifts - shifts.mean(), kind)
