"""Progress on standard error: live bars in a terminal, one line a step elsewhere."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich import progress
from rich.console import Console

from pipeline_runtime.redaction import clean

Item = TypeVar("Item")

_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str, style: str | None = None) -> None:
    _console.print(clean(message), style=style)


@contextmanager
def silenced() -> Iterator[None]:
    _console.quiet = True
    try:
        yield
    finally:
        _console.quiet = False


@contextmanager
def step(description: str, total: int | None = None) -> Iterator[progress.Progress]:
    started = time.perf_counter()
    count = [progress.MofNCompleteColumn()] if total else []
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *count,
        progress.TimeElapsedColumn(),
        console=_console,
        transient=True,
        refresh_per_second=2,
        disable=not _console.is_terminal,
    ) as bar:
        bar.add_task(clean(description), total=total)
        yield bar
    say(f"{description}: {time.perf_counter() - started:.1f} s", style="dim")


def track(items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    with step(description, total) as bar:
        for item in items:
            yield item
            bar.advance(bar.task_ids[0])
