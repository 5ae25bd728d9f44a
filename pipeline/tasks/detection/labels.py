"""An image's objects: from COCO's columns to the model's classes, and into its input."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.data.labels.matching import Labels, match_labels
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.tasks.base import has_fields
from pipeline_runtime.batching import Arrays
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.columns import find_column, require_column
from pipeline_runtime.signature import Signature

if TYPE_CHECKING:
    from pipeline.data.sources.splits import Split

# Darknet's list of COCO's classes, which RT-DETR and many YOLO files have, takes these from VOC.
OLDER_NAMES = {
    "motorcycle": "motorbike",
    "airplane": "aeroplane",
    "couch": "sofa",
    "potted plant": "pottedplant",
    "dining table": "diningtable",
    "tv": "tvmonitor",
}
# As shares of the image's sides, and of its boxes.
_OVERHANG, _MOST_OUTSIDE = 0.05, 0.1


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    """A hook that was written for a classifier gives a number, which is ignored."""
    if not has_fields(label, boxes=list, classes=list):
        return isinstance(label, int | float)
    boxes, classes = label["boxes"], label["classes"]
    return (
        len(boxes) == len(classes) == len(label.get("crowds") or classes)
        and all(type(number) is int and number >= 0 for number in classes)
        and all(np.shape(box) == (4,) and np.abs(box).max() < 3 for box in boxes)
    )


def _read(split: "Split", model: Signature, options: DataOptions) -> Labels:
    from datasets import List, Value

    named, columns = options.label_column, split.columns
    column = require_column(columns, named, "label_column") if named else None
    column = column or find_column(columns, ("objects", "label"))
    cells = split.labels(column).values
    kind = {
        "boxes": List(List(Value("float64"))),
        "classes": List(Value("int64")),
        "crowds": List(Value("bool")),
    }
    if not any(isinstance(cell, Mapping) and {"bbox", "category"} <= cell.keys() for cell in cells):
        own = [{key: x.get(key) for key in kind} if _has_boxes(x) else None for x in cells]
        return Labels(own, kind=kind)
    sizes = [find_column(columns, [name]) for name in ("width", "height")]
    if None in sizes:
        raise PipelineError(f"data: the boxes in {column!r} need the columns width and height")
    classes, method = _classes(cells, columns[str(column)], model, options)
    rows = zip(cells, *(split.labels(name).values for name in sizes), strict=True)
    labels = [cell and _label(cell, size, classes) for cell, *size in rows]
    boxes = np.reshape([box for label in labels if label for box in label["boxes"]], (-1, 4))
    if (outside := (np.abs(boxes - 0.5) > 0.5 + _OVERHANG).any(axis=1).sum()) > max(
        _MOST_OUTSIDE * len(boxes), 1
    ):
        raise PipelineError(
            f"data: {outside} of {len(boxes)} boxes reach beyond their image. A bbox must be "
            "[left, top, width, height] in pixels"
        )
    return Labels(labels, kind=kind, method=method)


def _has_boxes(cell: Any) -> bool:
    return isinstance(cell, Mapping) and "boxes" in cell


def _classes(
    cells: list[Any], feature: Any, model: Signature, options: DataOptions
) -> tuple[dict[Any, int], str]:
    """For the categories that have objects: Roboflow lists one more, above them all."""
    used = list({category for cell in cells if cell for category in cell["category"]})
    names = getattr(getattr((feature or {}).get("category"), "feature", None), "names", None)
    own = model.class_names or ()
    older = {new: old for new, old in OLDER_NAMES.items() if old in own and new not in own}
    options = options.model_copy(update={"label_map": older | options.label_map})
    matched, method = match_labels(Labels(used, names), model, options)
    if (highest := max(filter(None, matched.values), default=0)) >= (model.class_count or np.inf):
        raise PipelineError(
            f"data: a category becomes class {highest}, but the model has {model.class_count} "
            "classes, counted from 0. Check data.label_offset and data.label_map"
        )
    return dict(zip(used, matched.values, strict=True)), method


def _label(cell: Mapping[str, Any], size: list[int], classes: Mapping[Any, int]) -> dict[str, Any]:
    boxes = np.reshape(cell["bbox"], (-1, 2, 2)).cumsum(axis=1) / size
    return {
        "boxes": boxes.reshape(-1, 4).tolist(),
        "classes": [classes[category] for category in cell["category"]],
        "crowds": [*map(bool, cell.get("iscrowd") or [False] * len(boxes))],
    }


OBJECTS = LabelRule(
    '{"boxes": [x0, y0, x1, y1] as shares of the input for each object, "classes": their numbers}',
    _is_label,
    _read,
    is_stratified=False,
)
