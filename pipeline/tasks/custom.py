"""Labels of any form, which only the user's metric hooks read."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.label_rule import DenseLabels, LabelRule
from pipeline.hooks.registry import Registry
from pipeline.tasks.any_input import input_task_of
from pipeline.tasks.base import ANY_RANK, Task, data_options
from pipeline.tasks.classes import are_classes
from pipeline.tasks.metrics import NO_METRIC
from pipeline.tasks.scores import Scores
from pipeline_runtime.batching import Batch, first
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import (
    LABEL_COLUMNS,
    MASK_COLUMNS,
    find_column,
    require_column,
)
from pipeline_runtime.predictors.tensors import TensorPredictor
from pipeline_runtime.signature import Signature

CUSTOM = "custom"
_COLUMNS = (*LABEL_COLUMNS, "targets", "y", *MASK_COLUMNS, "depth")


def _as_array(label: Any, model: Signature) -> Any:
    """Return numbers of one shape as an array, a single one as itself, and all else unchanged."""
    try:
        array = np.asarray(label)
    except (ValueError, RuntimeError):  # its rows differ in length
        return label
    if array.dtype.kind in "biuf" and array.ndim:
        return array
    return label if array.dtype == object else array.tolist()


def _column(row: Mapping[str, Any], model: Signature, options: DataOptions) -> str | None:
    others = [name for name in row if name not in model.names and row[name] is not None]
    if named := options.label_column:
        return find_column(others, [named, "label"]) or require_column(row, named, "label_column")
    return find_column(others, _COLUMNS)


@Registry.register_task(CUSTOM)
class Custom(TensorPredictor, Task):
    metrics = (NO_METRIC,)
    role = "unknown"
    label_rule = LabelRule(
        "anything", lambda *_: True, is_stratified=False, dense=DenseLabels(_as_array)
    )
    hook_result = "an array", ANY_RANK
    predicts_class = False
    takes_any_input = True

    def fits_rows(self, rows: Any, model: Signature, options: DataOptions) -> bool:
        names = [*filter(None, [options.label_column]), *LABEL_COLUMNS]
        cells = (row.get(find_column(row, names)) for row in rows if isinstance(row, Mapping))
        return not all(_is_class(_as_array(cell, model), model) for cell in cells)

    def input_task(self, model: Signature) -> Task:
        return input_task_of(model)

    def hub_tag(self, model: Signature | None, hints: str) -> str | None:
        return None

    def source(self, found: Any, ignored: set[Path]) -> Any:
        from pipeline.data.sources.mask_folder import with_masks

        return with_masks(found, ignored)

    def pre_process(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        for row in self._labelled(rows, setting):
            label, content = row["label"], row | {"label": None}
            for inputs, _ in super().pre_process([content], processor, setting):
                yield inputs, label

    def as_samples(self, rows: Any, setting: Setting) -> Iterator[Any]:
        return ((row, row["label"]) for row in self._labelled(rows, setting))

    def _labelled(self, rows: Any, setting: Setting) -> Iterator[dict[str, Any]]:
        """Yield the rows with their labels under ``label``, and under no other name."""
        for given in rows:
            name = setting.model.names[0]
            row = given if isinstance(given, Mapping) else {name: given[0], "label": given[1]}
            column = _column(row, setting.model, data_options(setting))
            rest = {name: cell for name, cell in row.items() if name != column}
            yield rest | {"label": row.get(column or "")}

    def label_in(self, row: Mapping[str, Any], model: Signature) -> Any:
        return row.get("label")

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        return Scores()

    def dense_pairs(self, batches: Iterable[Batch]) -> Iterator[tuple[Any, Any]]:
        for batch in batches:
            yield from zip(first(batch.arrays), batch.labels, strict=True)


def _is_class(label: Any, model: Signature) -> bool:
    """Tell whether a label could be a class: a name, a whole number, a one-hot row, or missing."""
    if isinstance(label, np.ndarray):
        return label.size == 1 or (label.shape == (model.class_count,) and are_classes(label[None]))
    return not (isinstance(label, list | dict) or (isinstance(label, float) and label % 1 > 0))
