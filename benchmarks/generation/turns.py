"""Timing models in turn, each from a file or a text to its text."""

import csv
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

import pipeline
from pipeline.report.markdown import table
from pipeline.report.tables import Table

Write = Callable[[str], str]
THREADS = 2
# Long enough for the last model's idle threads to stop spinning.
_PAUSE_SECONDS = 0.02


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
    turns = [[_timed(write, x) for write in writers.values()] for x in (inputs[0], *inputs)][1:]
    means = np.mean([[seconds for _, seconds in turn] for turn in turns], axis=0)
    scores = [score([turn[i][0] for turn in turns], meant) for i in range(len(writers))]
    rows = [
        [name, f"{1000 * mean:.1f}", f"{means[0] / mean:.2f}", f"{value:.2f}"]
        for name, mean, value in zip(writers, means, scores, strict=True)
    ]
    return table(Table(["Model", f"Mean of {len(inputs)}, ms", *titles], rows))


def _timed(write: Write, item: str) -> tuple[str, float]:
    time.sleep(_PAUSE_SECONDS)
    started = time.perf_counter()
    return write(item), time.perf_counter() - started
