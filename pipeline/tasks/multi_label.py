"""Any number of classes for each sample, each decided by itself: a chance above one half.

A label is a row with 1 for each class that applies, and 0 for the others.
"""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.data.labels.matching import Labels, match_labels
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.registry import Registry
from pipeline.tasks.any_input import AnyInputTask, outputs_and_labels
from pipeline.tasks.metrics import F1, Metric
from pipeline.tasks.scores import ONE_CLASS, Case, Scores, Statistic, evidence_row
from pipeline_runtime.batching import Arrays, Batch
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.columns import LABEL_COLUMNS, find_column
from pipeline_runtime.predictors.chances import as_chances
from pipeline_runtime.predictors.numbers import MultiLabeller
from pipeline_runtime.signature import OutputKind, Signature

if TYPE_CHECKING:
    from pipeline.data.sources.splits import Split

_COLUMNS = (*LABEL_COLUMNS, "tags", "classes", "categories", "topics")
_SEPARATORS = re.compile(r"[,;|]|['\"] ['\"]")
_DECISIONS = {
    **dict.fromkeys(("1", "true", "yes", "x"), 1),
    **dict.fromkeys(("0", "false", "no", "", "none"), 0),
}


def _read_labels(split: "Split", model: Signature, options: DataOptions) -> Labels:
    by_class = [find_column(split.columns, [name]) for name in model.class_names or ()]
    if by_class and all(by_class) and not options.label_column:
        rows = zip(*(split.labels(name).values for name in by_class), strict=True)
        return Labels([_decisions(row) for row in rows])
    column = split.label_column(options.label_column, _COLUMNS)
    own, kind = split.labels(column), split.columns.get(column or "")
    names = own.names or getattr(getattr(kind, "feature", None), "names", None)
    lists = [None if cell is None else _items(cell, model) for cell in own.values]
    given = [items for items in lists if items is not None]
    if not names and all(len(x) == model.class_count and set(x) <= {0, 1} for x in given):
        return Labels([items and [*map(int, items)] for items in lists], column=column)
    every = Labels([item for items in given for item in items], names)
    classes = iter(match_labels(every, model, options)[0].values)
    chosen = [items if items is None else {next(classes) for _ in items} for items in lists]
    places = range(model.class_count or 0)
    return Labels(
        [c if c is None else [int(i in c) for i in places] for c in chosen], column=column
    )


def _decisions(cells: Iterable[Any]) -> list[int] | None:
    """Read a 0 or 1 for each class. An empty cell is 0, and -1 marks a row without a label."""
    words = [str(cell).strip().lower().removesuffix(".0") for cell in cells]
    if "-1" in words:
        return None
    if unknown := set(words) - _DECISIONS.keys():
        raise PipelineError(f"data: a class's column holds {listing(unknown)}, and not 0 or 1")
    return [_DECISIONS[word] for word in words]


def _items(cell: Any, model: Signature) -> list[Any]:
    """Return a cell's items, which it spells as ``a, b``, ``a|b``, ``['a', 'b']`` or ``0 1 0``."""
    if isinstance(cell, dict):
        return [name for name, applies in cell.items() if applies]
    if not isinstance(cell, str) or cell in (model.class_names or ()):
        return cell if isinstance(cell, list) else [cell]
    text = cell.strip("[]() ").replace("True", "1").replace("False", "0")
    if re.fullmatch(r"[\d.,;| ]*", text):
        return [float(number) for number in re.findall(r"\d+\.?\d*", text)]
    return [name for part in _SEPARATORS.split(text) if (name := part.strip(" '\""))]


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    is_row = isinstance(label, list) and all(value in (0, 1) for value in label)
    return is_row and len(label) == (model.class_count or len(label))


def _f1_of_always_the_same(truth: np.ndarray) -> float:
    """Return the F1 of the best constant answer, which holds the commonest few classes."""
    right = np.sort(truth.sum(axis=0))[::-1].cumsum()
    return float((2 * right / (len(truth) * np.arange(1, len(right) + 1) + truth.sum())).max())


@Registry.register_task("multi-label")
class MultiLabel(MultiLabeller, AnyInputTask):
    metrics = (F1, Metric(name="macro_f1", title="Macro F1", is_percentage=True, style=".2f"))
    role = "label_scores"
    label_rule = LabelRule("a 0 or a 1 for each of the model's classes", _is_label, _read_labels)
    hook_result = "a row with a score or a decision for each class", 2
    stored_types = list[int], list[int], evidence_row(2)

    def fits_output(self, kind: OutputKind) -> bool:
        return kind == "multi_label"

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        outputs, labels = outputs_and_labels(batches)
        said = as_chances(outputs) > 0.5
        cases = [
            Case((index,), np.flatnonzero(row).tolist(), label and np.flatnonzero(label).tolist())
            for index, (row, label) in enumerate(zip(said, labels, strict=True))
        ]
        if not (known := [index for index, label in enumerate(labels) if label is not None]):
            return Scores(said.ravel(), cases=cases)
        predicted, truth = said[known], np.array([labels[index] for index in known], bool)
        counts = np.stack([2 * (predicted & truth), predicted.astype(int) + truth], axis=1)

        def macro_f1(rows: np.ndarray) -> float:
            right, total = rows.sum(axis=0)
            return float(np.mean(right[total > 0] / total[total > 0])) if total.any() else 0

        statistics = {
            "f1": self.main_statistic(counts.sum(axis=2)),
            "macro_f1": Statistic(macro_f1, counts.astype(np.int8)),
        }
        doubt = ONE_CLASS if (truth == truth[0]).all() else None
        labelled = predicted.astype(int), truth.astype(int)
        return Scores(
            said.ravel(), statistics, labelled, cases, _f1_of_always_the_same(truth), doubt
        )

    def main_statistic(self, table: np.ndarray) -> Statistic:
        return Statistic.micro_f1(table)

    def show(self, value: Any, class_names: Mapping[int, str]) -> str:
        return ", ".join(class_names.get(i, f"class {i}") for i in value or ()) or "no class"
