"""What a task takes as a label."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.data.labels.matching import Labels
from pipeline.data.options import DataOptions
from pipeline_runtime.batching import Arrays
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import Signature

if TYPE_CHECKING:
    from pipeline.data.sources.splits import Split


@dataclass(frozen=True)
class DenseLabels:
    """How to handle labels that may be as large as their samples, and so are kept on disk."""

    as_array: Callable[[Any, Signature], Any]
    """Turns one label into an array, if it can be one."""
    read: "Callable[[Split, Signature, DataOptions], Labels | None] | None" = None
    """Gives labels that are made as their rows are taken, for a split that needs that."""
    settle: Callable[[Sequence[Any], Signature, DataOptions], Callable[[Any], Any]] | None = None
    """Takes all the labels that were drawn, and gives the function that finishes each."""


@dataclass(frozen=True)
class LabelRule:
    """Describes what a task takes as the label of one sample."""

    expected: str = "a class index"
    fits: Callable[[Any, Arrays, Signature], bool] | None = None
    """Takes the label and its sample. ``None`` where a label is one of the model's classes."""
    read: "Callable[[Split, Signature, DataOptions], Labels] | None" = None
    """Gives every row's label, where rows have one each and it is not a class."""
    case_field: str | None = None
    """Where several samples get one prediction: the field of their labels that they share."""
    has_corpus: bool = False
    """Whether sizes count cases, and a sample whose label lacks that field serves them all."""
    is_stratified: bool = True
    """Whether every label is drawn once before any is drawn again."""
    dense: DenseLabels | None = None
    token_field: str | None = None
    """The field of a loader's sample that holds its label as tokens, unless it has another."""

    def is_document(self, label: Any) -> bool:
        """Tell whether a sample is a corpus document, which is kept even if it is a copy."""
        return self.has_corpus and label is not None and self.case_field not in label

    def count(self, labels: Sequence[Any]) -> int:
        """Count samples as the recipe's sizes do: by query where there is a corpus."""
        cases = {x.get(self.case_field) for x in labels if x and self.has_corpus} - {None}
        return len(cases) or len(labels)

    def lacks_classes(self, model: Signature) -> bool:
        """Tell whether a label is one of the model's classes, and the model shows none."""
        return self.is_class and not model.has_classes

    def check_classes(
        self, labels: Sequence[Any], model: Signature, name_of: Callable[[int], str]
    ) -> None:
        """Refuse a label that is beyond the model's classes."""
        count = model.class_count or 0
        for index, label in enumerate(labels if self.is_class and count > 1 else ()):
            if label is not None and label >= count:
                raise PipelineError(
                    f"data: a sample has the label {label}, but the model has {count} classes, "
                    f"counted from 0 ({name_of(index)})"
                )

    @property
    def missing(self) -> float:
        """Return the value that stands for no label, since torch cannot collate ``None``."""
        return math.nan if self.read or self.dense else -1

    @property
    def is_class(self) -> bool:
        return self.fits is None
