"""The rows for calibration or evaluation, with their labels matched to the model's classes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.data.labels.matching import Labels, names_in_the_data
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.data.sampling import Subset, choose_splits, select_rows
from pipeline.data.sources.image_columns import ImageColumns
from pipeline.data.sources.source import Source, hub_refusal
from pipeline.data.sources.splits import Split
from pipeline.hooks.hook import Hook
from pipeline_runtime.errors import PipelineError, summary
from pipeline_runtime.signature import Signature


@dataclass(frozen=True)
class DataConfig:
    """Everything that decides which samples a source gives."""

    source: Source
    options: DataOptions
    model: Signature
    pre_process: Hook
    dataloader: Hook | None
    label_rule: LabelRule
    processor: Callable[[], Any]
    """Loads the model's image processor or tokenizer, which is slow."""
    processor_fingerprint: str
    replaces_recipe_source: bool
    shares_source: bool = True
    """Whether calibration and evaluation draw from the same source."""
    plain_pre_process: Hook | None = None
    """The task's own, to tell whether a hook prepares the rows in the same way."""
    evaluated_label: str | None = None
    """For other data to calibrate on, the evaluation's label column. It is not a row's content."""


@dataclass(frozen=True)
class Drawn:
    rows: Any
    split: str
    label_match: str
    label_column: str | None
    images: ImageColumns
    dataset_name: str | None
    own: Labels
    """The whole split's labels, as the source has them."""
    numbers: Sequence[int]
    """The rows' places in the split."""
    notes: Sequence[str]
    columns: Sequence[str]
    class_names: dict[int, str]


def draw(
    config: DataConfig,
    role: Subset,
    scratch: Path,
    match: Callable[[Labels, Split], tuple[Labels | None, str]],
) -> Drawn:
    options = config.options
    with reading(config.source):
        splits = config.source.open(scratch)
        only = None if config.shares_source else role
        lenient, usual = config.replaces_recipe_source, config.source.usual_splits
        chosen = choose_splits(list(splits), options, lenient, only, usual)
        name, split = chosen[role], splits[chosen[role]]
        split.fit_to(config.model, bool(options.pre_process))
        rule = config.label_rule
        column = split.label_column(options.label_column) if rule.is_class or rule.read else None
        # A user's hook may read such a column as it is.
        if not column and rule.is_class and not (options.pre_process or options.dataloader):
            column = split.column_of_classes(config.model, options)
        own = split.labels(column)
        if not own.values:
            raise PipelineError(f"data: split {name!r} has no rows")
        shared = config.shares_source and chosen["calibration"] == chosen["evaluation"]
        classes = [*map(str, own.values)] if rule.is_stratified else [None] * len(own.values)
        split, numbers = split.with_context(
            select_rows(classes, role, options, shared), role, config.model
        )
        labels, method = match(own, split)
        if labels and labels.column and (rule.dense or not options.pre_process):
            column = labels.column
    images = _image_columns(config)
    with reading(config.source):
        rows = split.take(numbers, labels, column, images, scratch)
    # A hook that reads the columns shows that their names are names.
    has_names = options.pre_process or not split.is_header_in_doubt
    return Drawn(
        rows,
        name,
        method,
        column,
        images,
        split.dataset_name,
        own,
        numbers,
        split.notes,
        [x for x in split.columns if has_names or x in config.model.names],
        _class_names(own, labels, rule) if labels else {},
    )


def _class_names(own: Labels, labels: Labels, rule: LabelRule) -> dict[int, str]:
    if rule.read:
        return dict(enumerate(labels.names or ()))
    return names_in_the_data(own, labels) if rule.is_class else {}


def _image_columns(config: DataConfig) -> ImageColumns:
    """Choose how images are read. Only a model with one or three channels gets them converted."""
    shape = config.model.inputs[0].shape
    channels = {axis for axis in (*shape[1:2], *shape[-1:]) if isinstance(axis, int)}
    is_usual = config.model.inputs[0].role == "image" and bool(channels & {1, 3} or not channels)
    # A mask's palette holds its classes.
    return ImageColumns(config.options.skip_unreadable, is_usual and not config.label_rule.dense)


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Add the source's name to any error that is raised in the block."""
    try:
        with source.hook.locating_errors() if source.hook else nullcontext():
            yield
    except PipelineError as error:
        if source.name in str(error) or str(source) in str(error):
            raise
        raise PipelineError(f"{error} (reading {source})") from error
    except Exception as error:
        cause = hub_refusal(error) or summary(error.__cause__ or error)
        raise PipelineError(f"data: cannot read {source}: {cause}") from error
