"""Makes a source of a live loader, with rows in the form that the model and its task take."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from datasets import ClassLabel

from pipeline.data.rows import RowsView
from pipeline.data.sources.fields import Fields, arrays_in, shown
from pipeline.data.sources.layout import DENSE, LABEL, SampleLayout, is_place, label_field, layouts
from pipeline.data.sources.loader import LoaderRows
from pipeline.data.sources.source import Source, Splits
from pipeline.data.sources.splits import SequenceSplit
from pipeline.tasks import TASKS
from pipeline.tasks.classes import are_classes
from pipeline_runtime.batching import MASK
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.columns import LABEL_COLUMNS
from pipeline_runtime.signature import OutputKind, Signature

_IGNORED_TOKEN = -100
_SEGMENTS = "token_type_ids"


def loader_source(name: str, rows: LoaderRows, is_models_own: bool) -> Source:
    """Return the rows as a source.

    ``is_models_own`` says that the model was trained on these class numbers, whatever their names.
    """

    def open_splits(scratch: Path) -> Splits:
        return {role: _LoaderSplit(some, rows, is_models_own) for role, some in rows.splits.items()}

    return Source(
        name,
        [rows.fingerprint, is_models_own],
        open_splits,
        holds_inputs=rows.layout is not None,
        output_kind=partial(_output_kind, rows),
    )


class _LoaderSplit(SequenceSplit):
    def __init__(self, rows: Sequence[Fields], whole: LoaderRows, is_models_own: bool) -> None:
        super().__init__(rows)
        self._whole, self._is_models_own = whole, is_models_own
        self._class_names: Mapping[str, list[str]] = {}
        self.notes = whole.notes

    def fit_to(self, model: Signature, is_for_hook: bool) -> None:
        whole, rows, task = self._whole, self._rows, TASKS[model.task]
        if not self._is_models_own or (model.class_names and not whole.layout):
            self._class_names = whole.class_names
        if not whole.layout:
            return
        vectors = _label_vectors(whole, model)
        is_one_hot = vectors is not None and task.are_one_hot(vectors)
        first = _for_model(model, is_one_hot, whole.splits["evaluation"][0])
        is_labelled = _label_fits(first, model)
        unused = LABEL if LABEL in first else DENSE
        if unused in first and not (is_labelled or task.label_rule.dense):
            self.notes = [
                *whole.notes,
                f"The labels, of shape {list(np.shape(first[unused]))}, were not used: the task "
                f"{task.name!r} takes {task.label_rule.expected}. A metric hook can read any.",
            ]

        def read(index: int) -> Fields:
            row = _for_model(model, is_one_hot, rows[index])
            return {name: cell for name, cell in row.items() if is_labelled or name != LABEL}

        self._rows = RowsView(rows, read)

    @property
    def columns(self) -> Mapping[str, Any]:
        named = {column: ClassLabel(names=names) for column, names in self._class_names.items()}
        return {column: named.get(column) for column in super().columns}

    def label_column(
        self, named: str | None, usual_names: Sequence[str] = LABEL_COLUMNS
    ) -> str | None:
        if not self._whole.layout:
            return super().label_column(None if is_place(named or "") else named, usual_names)
        # An input may have a label's name, such as a decoder's ``target``.
        return LABEL if LABEL in self.columns else None


def _output_kind(rows: LoaderRows, model: Signature) -> OutputKind:
    """Infer what the model's head is for from vectors of labels, where its config does not say."""
    vectors = _label_vectors(rows, model)
    if vectors is None or model.first_output != "other" or are_classes(vectors):
        return model.first_output
    return "multi_label" if np.isin(vectors, (0, 1)).all() else "number"


def _label_vectors(rows: LoaderRows, model: Signature) -> np.ndarray | None:
    """Return the evaluation labels as a matrix, if each has a number for every class."""
    if not (rows.layout and model.has_classes):
        return None
    vectors = []
    for row in rows.splits["evaluation"]:
        if np.shape(row.get(LABEL, 0)) != (model.class_count,):
            return None
        vectors.append(row[LABEL])
    return np.array(vectors)


def layout_for(model: Signature, named_label: str | None, sample: Fields) -> SampleLayout:
    """Find which fields of a sample are the inputs of a model whose signature is known."""
    is_open = MASK in model.names and len(model.inputs[model.names.index(MASK)].shape) == 2
    problems, arrays = [], arrays_in(sample)
    if (tokens := TASKS[model.task].label_rule.token_field) in sample:
        named_label = label_field(sample, named_label) or tokens
    needed = (model.names, [name for name in model.names if name != _SEGMENTS])
    for layout in (x for names in needed for x in layouts(sample, names, len(names), named_label)):
        shapes = {name: arrays[field].shape for name, field in layout.inputs.items()}
        # A label would pass for a sequence of one token.
        if is_open and not all(shapes.get(name, shapes[MASK]) for name in (MASK, _SEGMENTS)):
            continue
        layout = SampleLayout(layout.inputs, layout.label, trims=is_open)
        try:
            model.conform(_for_model(model, False, layout.row(sample)), batched=False)
        except PipelineError as error:
            problems.append(f": {error}")
        else:
            return layout
    raise PipelineError(
        f"data: the model takes {listing(model.names)}, but a sample holds {shown(sample)}"
        + "".join(problems[:1])
    )


def _for_model(model: Signature, is_one_hot: bool, row: Fields) -> Fields:
    if is_one_hot:
        row[LABEL] = row[LABEL].argmax()
    if _SEGMENTS in model.names and MASK in row:
        # As transformers does without them.
        row.setdefault(_SEGMENTS, np.zeros_like(row[MASK]))
    length = model.inputs[0].shape[-1] if MASK in row else None
    if isinstance(length, int) and row[MASK].ndim == 1 and len(row[MASK]) < length:
        fills = {spec.name: spec.padding for spec in model.inputs} | {LABEL: _IGNORED_TOKEN}
        for name in [name for name in row if np.shape(row[name]) == row[MASK].shape]:
            row[name] = np.pad(row[name], (0, length - len(row[name])), constant_values=fills[name])
    return row


def _label_fits(row: Fields, model: Signature) -> bool:
    if LABEL not in row:
        return False
    task, size = TASKS[model.task], np.size(row[LABEL])
    rule, label = task.label_rule, task.label_in(row, model)
    if rule.dense:
        return True  # each is checked as it is stored
    if rule.fits is None or rule.read:
        return size == 1 or bool(rule.read and (size == model.class_count or rule.token_field))
    # A text may have no hidden token.
    is_missing = label is None and size > 1
    arrays = model.conform(row, batched=False)
    return is_missing or rule.fits(np.asarray(label).tolist(), arrays, model)
