"""Rows for an Olive hook, which expects the source's own labels and may map them itself."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import datasets

from pipeline.core.errors import PipelineError
from pipeline.core.signature import Signature
from pipeline.data.labels.matching import Labels, match_labels
from pipeline.data.options import DataOptions


def matched_classes(
    labels: Labels, model: Signature, options: DataOptions
) -> tuple[dict[Any, int] | None, str]:
    """The model's class for each label, to be applied if the hook hands the labels on unchanged."""
    if options.labels == "none":
        return None, "none"
    try:
        matched, method = match_labels(labels, model, options)
    except PipelineError:
        if options.label_map:
            raise
        return None, "none"  # the hook knows best
    pairs = zip(labels.values, matched.values, strict=True)
    return {own: index for own, index in pairs if index is not None}, method


def are_unchanged(
    given: Sequence[Any], read: Sequence[str] | None, drawn: Sequence[Any], classes: dict[Any, int]
) -> bool:
    """Whether a hook's labels are still the source's. ``read`` has those of the samples' rows."""
    if read:
        return all(new is None or str(new) == old for new, old in zip(given, read, strict=True))
    # Without the rows, only the counts tell. Where they fit both ways, the hook is trusted.
    counts = Counter(label for label in given if label is not None)
    as_classes = Counter(map(classes.get, drawn))
    is_identity = all(own == index for own, index in classes.items())
    return counts <= Counter(drawn) and (is_identity or not counts <= as_classes)


def named_rows(rows: Any, dataset_name: str | None, needs_no_table: bool) -> Any:
    """Hooks tell by the dataset's name whether its labels need mapping.

    For ImageNet's synsets they would download a table to do what is done here without one, so
    such data goes under another name.
    """
    if isinstance(rows, datasets.Dataset) and dataset_name:
        rows.info.dataset_name = dataset_name + ("-rows" if needs_no_table else "")
    return rows
