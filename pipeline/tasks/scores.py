"""What a task makes of a model's outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, FiniteFloat

ONE_CLASS = "every sample has the same label"


@dataclass(frozen=True)
class Statistic:
    """A metric as a function of a table with a row for each case, so that it can be resampled."""

    function: Callable[[np.ndarray], float]
    table: np.ndarray
    kind: Literal["rate", "stepped", "smooth"] = "stepped"
    """A stepped metric moves only when a prediction flips; a smooth one, with every score."""

    @classmethod
    def rate(cls, hits: np.ndarray) -> "Statistic":
        return cls(np.mean, hits.reshape(-1, 1).astype(bool), "rate")

    @classmethod
    def micro_f1(cls, counts: np.ndarray) -> "Statistic":
        """Return micro F1 from rows of twice a case's hits, and its predicted plus true items."""
        return cls(lambda rows: rows[:, 0].sum() / max(rows[:, 1].sum(), 1), counts)

    @property
    def n(self) -> int:
        return len(self.table)

    def of(self, chosen: np.ndarray) -> float:
        return float(self.function(self.table[chosen]))

    def fall_to(self, other: "Statistic", chosen: np.ndarray) -> float:
        """Return how much lower another model's statistic is on the same cases."""
        # Constant outputs have no correlation, which counts as 0.
        return float(self.of(chosen) - np.nan_to_num(other.of(chosen)))


@dataclass(frozen=True, slots=True)
class Case:
    """What gets one prediction: a sample, a question's windows, or a pair of texts."""

    samples: tuple[int, ...]
    prediction: Any = None
    label: Any = None


@dataclass(frozen=True)
class Scores:
    predictions: np.ndarray | None = None
    """What agreement compares."""
    statistics: dict[str, Statistic] = field(default_factory=dict)
    labelled: tuple[np.ndarray, np.ndarray] | None = None
    """The predictions and labels that metric hooks get."""
    cases: Sequence[Case] = ()
    """The cases. Those with a label match the rows of the main metric's table, in order."""
    chance: float = 0
    """The main metric of the best answer that ignores the input."""
    doubt: str | None = None
    """Why these labels cannot pass a model."""


def objects(items: Sequence[Any]) -> np.ndarray:
    """Return an array of lists or texts that NumPy does not try to stack."""
    return np.fromiter(items, dtype=object, count=len(items))


def as_table(rows: Sequence[Sequence[float]]) -> np.ndarray:
    """Return a report's rows as an array. They may differ in length."""
    arrays = [np.array(row, np.float64) for row in rows]
    return np.array(arrays) if len(set(map(len, rows))) == 1 else objects(arrays)


def evidence_row(width: int, item: Any = FiniteFloat) -> Any:
    """Return the type of a row in a ``Statistic``'s table, as ``report.json`` stores it."""
    return Annotated[list[item], Field(min_length=width, max_length=width)]
