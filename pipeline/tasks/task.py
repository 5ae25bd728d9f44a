"""What a task supplies: the hooks that a recipe leaves out, and its standard metrics."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from pipeline.core.batching import Arrays
from pipeline.core.signature import Signature
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.hook_results import LabelRule
from pipeline.data.store import Batch

PREDICTION = "post_process/prediction"
"""Where a classifier's outputs hold what the post-process hook returned."""


@dataclass(frozen=True)
class Statistic:
    """A metric as a function of a table with a row for each case, so that it can be resampled."""

    statistic: Callable[[np.ndarray], float]
    table: np.ndarray
    kind: Literal["rate", "stepped", "smooth"] = "stepped"
    """A stepped metric moves only when a prediction flips; a smooth one, with every score."""

    @classmethod
    def rate(cls, hits: np.ndarray) -> "Statistic":
        return cls(np.mean, hits.reshape(-1, 1).astype(bool), "rate")

    @property
    def n(self) -> int:
        return len(self.table)

    def of(self, chosen: np.ndarray) -> float:
        return float(self.statistic(self.table[chosen]))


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
    measures: dict[str, Statistic] = field(default_factory=dict)
    labelled: tuple[np.ndarray, np.ndarray] | None = None
    """The predictions and labels that metric hooks get."""
    cases: Sequence[Case] = ()
    """Those with a label match the rows of the main metric's table, in order."""


@dataclass(frozen=True)
class Setting:
    """What a default pre-process may need besides the rows."""

    model: Signature
    options: DataOptions


@dataclass(frozen=True)
class Task:
    main_metric: str
    pre_process: Callable[[Any, Any, Setting], Iterator[Any]]
    """Takes the rows, the model's processor and the setting."""
    score: Callable[[Iterable[Batch], Signature], Scores]
    """Takes batches of kept outputs with their labels."""
    keep: Callable[[Arrays, Batch], Arrays] = lambda outputs, batch: outputs
    """The part of the outputs that counts. Fidelity to fp32 is measured on its first array."""
    label_rule: LabelRule = field(default_factory=LabelRule)
    outputs: tuple[str, int] | None = None
    """Unless labels are classes: what a post-process hook returns, and the axes ``keep`` leaves."""
    main_statistic: Callable[[np.ndarray], Statistic] = Statistic.rate
    """Rebuilds the main metric from its table, which reports store. Its columns cannot change."""

    @property
    def class_labels(self) -> bool:
        """Whether each row has one class as its label, to be matched to the model's."""
        return self.label_rule.is_class


def first(outputs: Arrays) -> np.ndarray:
    return next(iter(outputs.values()))


def has_fields(label: Any, **types: Any) -> bool:
    return isinstance(label, dict) and all(isinstance(label.get(k), t) for k, t in types.items())


def objects(items: Sequence[Any]) -> np.ndarray:
    """An array of lists or texts that NumPy does not try to stack."""
    return np.fromiter(items, dtype=object, count=len(items))
