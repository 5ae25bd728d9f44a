"""A loader's samples as the source of a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from datasets import ClassLabel
from PIL import Image

from pipeline.core.progress import say, step
from pipeline.data.rows import RowsView
from pipeline.data.sampling import choose_splits
from pipeline.data.sources.fields import Fields, arrays_in, shown
from pipeline.data.sources.layout import LABEL, Layout, is_place, layouts, raw_row
from pipeline.data.sources.loader import Loader, StoredRows
from pipeline.data.sources.sequences import SequenceSplit
from pipeline.data.sources.source import Source
from pipeline.recipe.schema import Recipe
from pipeline.tasks import TASKS
from pipeline_runtime.batching import MASK
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.columns import LABEL_COLUMNS
from pipeline_runtime.preprocessing.sound import Recording
from pipeline_runtime.signature import OutputKind, Signature

_IGNORED_TOKEN = -100
_SEGMENTS = "token_type_ids"


@dataclass(frozen=True)
class Feed:
    name: str
    calibration: StoredRows
    evaluation: StoredRows
    layout: Layout | None
    """``None`` for texts and pictures, which the model's own processor prepares."""
    class_names: Mapping[str, list[str]]
    """By column."""
    notes: list[str]
    is_models_own: bool
    """Whether the model was trained on these class numbers, whatever their names."""

    def label_kind(self, model: Signature) -> OutputKind:
        """A row of labels shows what a head is for, where its config does not."""
        rows = self._label_rows(model)
        if rows is None or model.first_output != "other" or _are_classes(rows):
            return model.first_output
        return "multi_label" if np.isin(rows, (0, 1)).all() else "number"

    def _label_rows(self, model: Signature) -> np.ndarray | None:
        shape = np.shape(self.evaluation[0].get(LABEL, 0))
        if not (self.layout and model.has_classes and shape == (model.class_count,)):
            return None
        labels = [row.get(LABEL, 0) for row in self.evaluation]
        return np.array(labels) if all(np.shape(x) == shape for x in labels) else None

    def source(self, model: Signature) -> Source:
        notes, read, is_labelled = list(self.notes), lambda row: row, True
        if self.layout:
            task, rows = TASKS[model.task], self._label_rows(model)
            is_one_hot = task.is_classifier and rows is not None and _are_classes(rows)
            read = partial(_for_model, model, is_one_hot)
            is_labelled = _label_fits(first := read(self.evaluation[0]), model)
            if LABEL in first and not is_labelled:
                notes.append(
                    f"The labels, of shape {list(np.shape(first[LABEL]))}, were not used: the task "
                    f"{task.name!r} takes {task.label_rule.expected}."
                )

        by_name = not self.is_models_own or (model.class_names and not self.layout)
        names = self.class_names if by_name else {}

        def split(rows: StoredRows) -> SequenceSplit:
            def row(index: int) -> Fields:
                return {k: v for k, v in read(rows[index]).items() if is_labelled or k != LABEL}

            return _Split(RowsView(rows, row), self.layout, names, notes)

        splits = {"calibration": split(self.calibration), "evaluation": split(self.evaluation)}
        content = [self.calibration.fingerprint, self.evaluation.fingerprint]
        return Source(self.name, [content, names, notes], lambda scratch: splits)


class _Split(SequenceSplit):
    def __init__(
        self, rows: Any, layout: Layout | None, names: Mapping[str, list[str]], notes: list[str]
    ) -> None:
        super().__init__(rows)
        self._layout, self._names, self.notes = layout, names, notes

    @property
    def columns(self) -> Mapping[str, Any]:
        named = {column: ClassLabel(names=names) for column, names in self._names.items()}
        return {column: named.get(column) for column in super().columns}

    def label_column(
        self, named: str | None, usual_names: Sequence[str] = LABEL_COLUMNS
    ) -> str | None:
        if not self._layout:
            return super().label_column(None if is_place(named or "") else named, usual_names)
        # An input may have a label's name, such as a decoder's ``target``.
        return LABEL if LABEL in self.columns else None


def read_feed(
    data: Any, recipe: Recipe, fit: Callable[[Fields], Layout], is_models_own: bool
) -> Feed:
    """``fit`` says how the model takes a sample."""
    options = recipe.data
    parts = {str(name): part for name, part in data.items()} if _has_splits(data) else {"all": data}
    chosen = choose_splits(list(parts), options, lenient=True)
    loaders = {id(parts[name]): parts[name] for name in chosen.values()}
    first, *others = (Loader(_as_iterable(part), options.seed) for part in loaders.values())
    last = others[0] if others else first
    is_batched, layout = _fitting(last, fit)
    as_row = layout.row if layout else partial(raw_row, named_label=options.label_column)
    size, spare = options.calibration.size, recipe.tune.samples if recipe.tune else 0
    with step(f"Reading the {options.source}"):
        if others:
            evaluation = last.read(is_batched, as_row, options.evaluation.size)
            calibration = first.read(_fitting(first, fit)[0], as_row, size + spare)
        else:
            rows = first.read(is_batched, as_row, size + options.evaluation.size + spare)
            if len(rows) < 2:
                raise PipelineError("data: calibration and evaluation need at least one row each")
            size = min(size, len(rows) // 2)
            end = size + options.evaluation.size
            calibration = StoredRows(rows.files[:size] + rows.files[end:])
            evaluation = rows[size:end]
    if layout:
        label = f"the label is {layout.label!r}" if layout.label else "there is no label"
        say(f"Of each sample, the model gets {listing(layout.inputs.values())}; {label}", "dim")
    label_field = layout.label if layout else "1"
    names = {LABEL if f == label_field else f: n for f, n in last.class_names.items()}
    name = str(options.source)
    return Feed(name, calibration, evaluation, layout, names, last.notes, is_models_own)


def _has_splits(data: Any) -> bool:
    return isinstance(data, Mapping) and not _is_one_batch(data)


def _is_one_batch(data: Any) -> bool:
    """Such as ``(inputs, labels)``, or what a tokenizer returns."""
    parts = data.values() if isinstance(data, Mapping) else data if type(data) is tuple else ()
    return bool(parts) and all(hasattr(part, "dtype") and part.ndim > 0 for part in parts)


def _as_iterable(data: Any) -> Any:
    from torch.utils.data import StackDataset

    if not _is_one_batch(data):
        return data
    parts = data.values() if isinstance(data, Mapping) else data
    if len(lengths := {len(part) for part in parts}) > 1:
        raise PipelineError(f"data: the arrays must have as many samples, not {sorted(lengths)}")
    return StackDataset(**data) if isinstance(data, Mapping) else StackDataset(*data)


def _fitting(loader: Loader, fit: Callable[[Fields], Layout]) -> tuple[bool, Layout | None]:
    """Whether the loader's items are batches, and how the model takes a sample."""
    ways, problems = list(loader.first_samples()), []
    for is_batched, sample in ways:
        try:
            return is_batched, fit(sample)
        except PipelineError as error:
            problems.append(error)
    if not ways:
        raise PipelineError("data: a batch must hold tensors with the samples on the first axis")
    is_batched, sample = ways[0]
    if is_raw(sample):
        return is_batched, None
    raise problems[0]


def is_raw(sample: Fields) -> bool:
    """Beside a tensor, a text is only a note, such as a file's name."""
    cells = (x[0] if isinstance(x, list) and x else x for x in sample.values())
    has_tensors = any(np.size(x) > 1 for x in sample.values() if isinstance(x, np.ndarray))
    return (
        any(isinstance(cell, str | Image.Image | Recording) for cell in cells) and not has_tensors
    )


def layout_for(model: Signature, named_label: str | None, sample: Fields) -> Layout:
    """For a model that says what it takes."""
    is_open = MASK in model.names and len(model.inputs[model.names.index(MASK)].shape) == 2
    problems, arrays = [], arrays_in(sample)
    needed = (model.names, [name for name in model.names if name != _SEGMENTS])
    for layout in (x for names in needed for x in layouts(sample, names, len(names), named_label)):
        shapes = {name: arrays[field].shape for name, field in layout.inputs.items()}
        # A label would pass for a sequence of one token.
        if is_open and not all(shapes.get(name, shapes[MASK]) for name in (MASK, _SEGMENTS)):
            continue
        layout = Layout(layout.inputs, layout.label, trims=is_open)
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


def _are_classes(rows: np.ndarray) -> bool:
    """One-hot, or smoothed."""
    return bool((rows >= 0).all() and np.allclose(rows.sum(axis=1), 1, atol=1e-3))


def _label_fits(row: Fields, model: Signature) -> bool:
    if LABEL not in row:
        return False
    task, size = TASKS[model.task], np.size(row[LABEL])
    rule, label = task.label_rule, task.label_in(row, model)
    if rule.fits is None or rule.read:
        return size == 1 or bool(rule.read and size == model.class_count)
    # A text may have no hidden token.
    is_missing = label is None and size > 1
    arrays = model.conform(row, batched=False)
    return is_missing or rule.fits(np.asarray(label).tolist(), arrays, model)
