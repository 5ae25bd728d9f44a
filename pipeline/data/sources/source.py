"""Where rows come from. Finding a source is cheap; its splits open only on a cache miss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from pipeline.core.errors import PipelineError
from pipeline.data.sources.sequences import SequenceSplit
from pipeline.data.sources.splits import DatasetSplit, Split, StreamSplit
from pipeline.hooks.hook import Hook

Splits = Mapping[str, Split]


class UnreachableError(PipelineError):
    """The source is not there, which is the only fault that a fallback covers."""


@dataclass(frozen=True)
class Source:
    name: str
    fingerprint: Any
    open: Callable[[Path], Splits]
    """Takes a scratch folder that lasts as long as the splits are in use."""
    hook: Hook | None = None
    """The dataset hook that gave the rows."""
    is_pre_processed: bool = False

    def __str__(self) -> str:
        return str(self.hook or self.name)


def as_splits(loaded: Any) -> Splits:
    parts = loaded if isinstance(loaded, Mapping) else {"all": loaded}
    return {str(name): _as_split(rows) for name, rows in parts.items()}


def _as_split(rows: Any) -> Split:
    if isinstance(rows, datasets.Dataset):
        return DatasetSplit(rows)
    if isinstance(rows, datasets.IterableDataset):
        return StreamSplit(rows)
    return SequenceSplit(rows)
