"""Timing models in turn, each from a file or a text to its text."""

import csv
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import pipeline
from pipeline.report.markdown import table
from pipeline.report.tables import Table

Write = Callable[[str], str]
THREADS = 2
# Long enough for the last model's idle threads to stop spinning.
_PAUSE_SECONDS = 0.05


def writer(folder: Path) -> Write:
    model = pipeline.load(folder, threads=THREADS)
    return lambda item: model.predict([item])[0]


def listed_files(split: Path) -> list[tuple[str, str]]:
    with (split / "metadata.csv").open(encoding="utf-8") as file:
        return [(str(split / row["file_name"]), row["text"]) for row in csv.DictReader(file)]


def compared(
    writers: Mapping[str, Write],
    samples: Sequence[tuple[str, str]],
    score: Callable[[list[str], list[str]], float],
    titles: Sequence[str],
) -> str:
    """Return a table whose last two columns have these titles: speed over the first, and score."""
    inputs, meant = map(list, zip(*samples, strict=True))
    turns = [[timed(write, x) for write in writers.values()] for x in (inputs[0], *inputs)][1:]
    means = np.mean([[seconds for seconds, _ in turn] for turn in turns], axis=0)
    scores = [score([turn[i][1] for turn in turns], meant) for i in range(len(writers))]
    rows = [
        [name, f"{1000 * mean:.1f}", f"{means[0] / mean:.2f}", f"{value:.2f}"]
        for name, mean, value in zip(writers, means, scores, strict=True)
    ]
    return table(Table(["Model", f"Mean of {len(inputs)}, ms", *titles], rows))


def timed(call: Callable[..., Any], *arguments: Any, pause: bool = True) -> tuple[float, Any]:
    """Return the seconds that a call takes, and its result."""
    time.sleep(pause * _PAUSE_SECONDS)
    started, result = time.perf_counter(), call(*arguments)
    return time.perf_counter() - started, result
