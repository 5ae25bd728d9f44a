"""The rows that a dataset hook returns."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from pipeline.data.options import DataOptions
from pipeline.data.rows import RowsView
from pipeline.data.sources.files import files_fingerprint
from pipeline.data.sources.source import Source, Splits, as_splits
from pipeline.hooks.hook import Hook
from pipeline_runtime.errors import noting

_TABLES = (datasets.Dataset, datasets.IterableDataset)
RowsMaker = Callable[[Any], Hook | None]
"""Gives the hook that has to make rows of a dataset hook's result, if one has to."""
_EXPECTED = "a dataset, a sequence or iterable of rows, or a dict of those by split"


def hook_source(
    options: DataOptions, hook: Hook, ignored: Collection[Path], rows_maker: RowsMaker | None
) -> Source:
    """Call a dataset hook. It runs every time, because only its result shows a change of data."""
    maker = hook
    if hook.asks_for("split") and "split" not in hook.options:
        names = (options.calibration.split or "train", options.evaluation.split or "validation")
        parts = {name: hook(source=options.source, split=name) for name in dict.fromkeys(names)}
    else:
        result = hook(source=options.source)
        if other := rows_maker and rows_maker(result):
            result, maker = other(result), other
        parts = dict(result) if isinstance(result, Mapping) else {"all": result}
    if not parts:
        raise maker.fault(f"expected {_EXPECTED}, but the dict is empty")
    parts = {name: _indexable(rows, maker) for name, rows in parts.items()}
    with maker.locating_errors():
        content = datasets.fingerprint.Hasher.hash(parts)
    path = Path(options.source or "")
    files = path.is_absolute() and path.exists() and files_fingerprint(path, ignored)

    def open_splits(scratch: Path) -> Splits:
        return as_splits({name: _locating_errors(rows, maker) for name, rows in parts.items()})

    fingerprint = [hook.fingerprint, content, files]
    return Source(hook.title, fingerprint, open_splits, maker, is_pre_processed=maker is not hook)


def _indexable(rows: Any, hook: Hook) -> Any:
    is_indexable = hasattr(rows, "__getitem__") and hasattr(rows, "__len__")
    # A data frame and a dict have both, but for their columns.
    is_by_column = isinstance(rows, Mapping) or hasattr(rows, "iloc")
    if isinstance(rows, str) or is_by_column or not (is_indexable or hasattr(rows, "__iter__")):
        raise hook.returned(rows, _EXPECTED)
    if is_indexable or isinstance(rows, _TABLES):
        return rows
    collected: list[Any] = []
    with noting(lambda: f"row {len(collected)}"), hook.locating_errors():
        collected.extend(rows)
    return collected


def _locating_errors(rows: Any, hook: Hook) -> Any:
    """Blame the dataset hook for errors in rows that it computes while another hook reads them."""
    return rows if isinstance(rows, _TABLES) else RowsView(rows, partial(_row, rows, hook))


def _row(rows: Any, hook: Hook, number: int) -> Any:
    with noting(lambda: f"row {number}"), hook.locating_errors():
        return rows[number]
