"""The tables. Each row is stored as it comes, so that a crash loses none."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.evaluate.latency import median_ratio
from pipeline.report.markdown import table
from pipeline.report.tables import Table, figure, interval

_COMPARED = [
    *("Peer", "With a CUDA graph", "Ours", "Without its graph"),
    *("× the peer", "Target", "× the peer with a graph", "Target"),
]
_HEADERS = {
    "ms": ["Case, in ms", "Batch", *_COMPARED],
    "tokens": ["Case, in tokens a second", "Batch", *_COMPARED],
    "figures": ["Case", "Figure", "Measured", "Target"],
}


@dataclass(frozen=True)
class Results:
    folder: Path

    def start(self, machine: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._write([("machine", [machine])])

    @property
    def rows(self) -> list[tuple[str, list[str]]]:
        return json.loads((self.folder / "results.json").read_bytes())

    @property
    def text(self) -> str:
        return (self.folder / "results.md").read_text("utf-8")

    @property
    def has_failed(self) -> bool:
        return any(row[1:2] == ["Error"] or row[1:3] == ["Verdict", "fail"] for _, row in self.rows)

    def add(self, case: str, title: str, measured: str, target: str = "") -> None:
        self._write([*self.rows, ("figures", [case, title, measured, target])])

    def add_speed(
        self, case: str, size: int, unit: str, times: Sequence[np.ndarray | str], goal: float | None
    ) -> None:
        """Add paired seconds: of the peer, without and with a graph, and ours, with and without.

        A text says why a model was not timed. Ours should never lose to the peer's graph.
        """
        cells = [x if isinstance(x, str) else _median(x, unit) for x in times]
        for peer, least in zip(times, (goal, 1), strict=False):
            if isinstance(peer, str):
                cells += ["", ""]
            else:
                ratio = median_ratio(peer, np.asarray(times[2]))
                cells += [interval(ratio, 1, ".2f"), against(ratio.value, least, is_least=True)]
        self._write([*self.rows, (unit, [case, str(size), *cells])])

    def _write(self, rows: list[tuple[str, list[str]]]) -> None:
        (self.folder / "results.json").write_text(json.dumps(rows), "utf-8")
        tables = [Table(x, [row for kind, row in rows if kind == k]) for k, x in _HEADERS.items()]
        parts = [*rows[0][1], *(table(x) for x in tables if x.rows)]
        (self.folder / "results.md").write_text("\n\n".join(parts) + "\n", "utf-8")


def against(value: float, target: float | None, is_least: bool) -> str:
    if target is None:
        return ""
    is_met = value >= target if is_least else value <= target
    return f"{target:g}, {'met' if is_met else 'missed'}"


def _median(seconds: np.ndarray, unit: str) -> str:
    middle = float(np.median(seconds))
    return figure(1000 * middle if unit == "ms" else 1 / middle)
