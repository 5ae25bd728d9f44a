"""What a task takes as a label."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.core.batching import Arrays
from pipeline.core.signature import Signature
from pipeline.data.labels.matching import Labels
from pipeline.data.options import DataOptions

if TYPE_CHECKING:
    from pipeline.data.sources.splits import Split


@dataclass(frozen=True)
class LabelRule:
    """What a task takes as the label of one sample."""

    expected: str = "a class index"
    fits: Callable[[Any, Arrays, Signature], bool] | None = None
    """Takes the label and its sample. ``None`` where a label is one of the model's classes."""
    read: "Callable[[Split, Signature, DataOptions], Labels] | None" = None
    """Gives every row's label, where rows have one each and it is not a class."""
    case_field: str | None = None
    """Where several samples get one prediction: the field of their labels that they share."""

    @property
    def missing(self) -> float:
        """What stands for no label where ``None`` cannot, as torch cannot collate it."""
        return math.nan if self.read else -1

    @property
    def is_class(self) -> bool:
        return self.fits is None
