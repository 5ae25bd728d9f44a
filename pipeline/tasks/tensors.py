"""Rows that already hold the model's inputs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def pre_process(rows: Iterable[Any]) -> Iterator[Any]:
    for row in rows:
        yield (row, row["label"]) if isinstance(row, Mapping) else row
