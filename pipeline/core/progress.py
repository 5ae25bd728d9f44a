"""Progress on standard error: live bars in a terminal, one line a step elsewhere."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
)

Item = TypeVar("Item")

_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str, style: str | None = None) -> None:
    _console.print(message, style=style)


@contextmanager
def silenced() -> Iterator[None]:
    _console.quiet = True
    try:
        yield
    finally:
        _console.quiet = False


@contextmanager
def _bar(description: str, total: int | None) -> Iterator[Progress]:
    started = time.perf_counter()
    count = [MofNCompleteColumn()] if total else []
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        *count,
        TimeElapsedColumn(),
        console=_console,
        transient=True,
        refresh_per_second=2,
        disable=not _console.is_terminal,
    ) as bar:
        bar.add_task(description, total=total)
        yield bar
    say(f"{description}: {time.perf_counter() - started:.1f} s", style="dim")


@contextmanager
def step(description: str) -> Iterator[None]:
    with _bar(description, None):
        yield


def track(items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    with _bar(description, total) as bar:
        for item in items:
            yield item
            bar.advance(bar.task_ids[0])
