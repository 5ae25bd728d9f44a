"""Masks that are drawn from COCO's polygons and run lengths.

Pixels outside every object are background. Where objects of two classes overlap, COCO does not say
which is in front, so those pixels are ignored, as in torchvision's reference.
"""

import io
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from pipeline.data.labels.matching import ClassLookup, Labels, declared_class
from pipeline.data.options import DataOptions
from pipeline.data.rows import RowsView
from pipeline.tasks.detection.labels import OLDER_NAMES
from pipeline_runtime.errors import PipelineError, failing_as, listing
from pipeline_runtime.signature import Signature

if TYPE_CHECKING:
    from pipeline.data.sources.splits import Split

DRAWN = "drawn_mask"
"""The column of these masks, whose numbers are the model's classes already."""
_COCO_IDS = 91
_BACKGROUND = ("background", "bg", "unlabeled", "unlabelled", "other")
# torchvision's models, and most others with 21 classes, have those of Pascal VOC.
_VOC = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat"),
    *("chair", "cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant"),
    *("sheep", "sofa", "train", "tvmonitor"),
)


def has_outlines(columns: Mapping[str, Any]) -> bool:
    objects = columns.get("objects")
    return isinstance(objects, Mapping) and {"outline", "category_id"} <= objects.keys()


def categories_in(columns: Mapping[str, Any]) -> Sequence[str]:
    return columns["objects"]["category"].feature.names


def masks_of_objects(
    split: "Split", model: Signature, options: DataOptions, void: int
) -> Labels | None:
    """Return masks that are drawn as they are asked for, if the split has outlines."""
    import datasets

    if not has_outlines(split.columns):
        return None
    cells = split.labels("objects").values
    used = {
        category: number
        for cell in cells
        for category, number in zip(cell["category"], cell["category_id"], strict=True)
    }
    classes, background, method = _classes(categories_in(split.columns), used, model, options)
    widths, heights = (split.labels(name).values for name in ("width", "height"))

    def mask(row: int) -> dict[str, Any]:
        size = round(heights[row]), round(widths[row])
        drawn = _drawn(cells[row], size, classes, background, void)
        file = io.BytesIO()
        # A PNG has no negative numbers.
        Image.fromarray(drawn.astype(np.uint8 if void > 0 else np.int32)).save(
            file, "PNG" if void > 0 else "TIFF"
        )
        return {"bytes": file.getvalue(), "path": None}

    masks: Any = RowsView(widths, mask)
    return Labels(masks, column=DRAWN, kind=datasets.Image(), method=method)


def _classes(
    names: Sequence[str], used: Mapping[int, str], model: Signature, options: DataOptions
) -> tuple[dict[int, int], int | None, str]:
    """Return the class of each category that the model knows, that of the background, and how.

    ``used`` has the id of each category that occurs, under its place in ``names``.
    """
    count, own = model.class_count or 0, model.class_names
    spellings = [(name, OLDER_NAMES.get(name, name)) for name in names]
    if not own and count == len(_VOC) and {*_VOC[1:]} <= {x for pair in spellings for x in pair}:
        own = _VOC
    lookup = ClassLookup(own or ())
    background = lookup.find(_BACKGROUND) if own else 0
    found = {place: lookup.find(pair) for place, pair in enumerate(spellings)}
    for place, name in enumerate(names):
        if name in options.label_map:
            found[place] = declared_class(name, options.label_map[name], model)
    known = {place: number for place, number in found.items() if number is not None}
    unknown = [names[place] for place in used if place not in known]
    spare = {*range(count)} - {*known.values(), background}
    if known and (options.label_map or not (unknown and spare)):
        return known, background, "label_map" if options.label_map else "name"
    if not own and (by_number := _by_number(len(names), used, count)):
        return *by_number, "index"
    classes = f"its classes are {listing(own, limit=5)}" if own else f"it has {count} classes"
    raise PipelineError(
        f"data: cannot match the categories {listing(unknown, limit=5)} to the model: {classes}. "
        "Set data.label_map for those that it knows, and the others count as background."
    )


def _by_number(
    categories: int, used: Mapping[int, str], count: int
) -> tuple[dict[int, int], int | None] | None:
    """Match categories to a model without class names, if the number of classes says how."""
    ids = {place: int(number) for place, number in used.items() if number.isdigit()}
    if count == categories + 1:
        return {place: place + 1 for place in used}, 0
    if count == 2 and len(used) == 1:
        return dict.fromkeys(used, 1), 0
    # Roboflow lists a category 0 above the others, and COCO's own ids have gaps.
    are_classes = len(ids) == len(used) and all(0 < number < count for number in ids.values())
    if are_classes and count >= categories and (count == _COCO_IDS or ids == {x: x for x in ids}):
        return ids, 0
    return ({place: place for place in used}, None) if count == categories else None


def _drawn(
    objects: Mapping[str, list[Any]],
    size: tuple[int, int],
    classes: Mapping[int, int],
    background: int | None,
    void: int,
) -> np.ndarray:
    mask, is_taken = np.full(size, void if background is None else background), np.zeros(size, bool)
    for category, outline in zip(objects["category"], objects["outline"], strict=True):
        if (number := classes.get(category, background)) in (None, background):
            continue
        with failing_as("data: an annotation's segmentation is no polygon or run-length code"):
            inside = _inside(json.loads(outline), size)
        mask[inside] = np.where(is_taken[inside] & (mask[inside] != number), void, number)
        is_taken |= inside
    return mask


def _inside(outline: Any, size: tuple[int, int]) -> np.ndarray:
    if not outline:
        raise ValueError("it is empty, while other annotations have one")
    if isinstance(outline, list):
        polygons = outline if isinstance(outline[0], list) else [outline]
        corners = [np.array(polygon, float).reshape(-1, 2) for polygon in polygons]
        if not all(np.isfinite(x).all() for x in corners):
            raise ValueError("a corner is no finite number")
        return np.any([_filled(x, size) for x in corners], axis=0)
    counts = outline["counts"]
    runs = _unpacked(counts) if isinstance(counts, str) else counts
    if sum(runs) != size[0] * size[1] or tuple(outline["size"]) != size:
        raise ValueError(f"its runs do not cover an image of {size[1]} × {size[0]}")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size[::-1]).T


def _filled(corners: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Find the pixels whose centre has an odd number of the polygon's edges to its left."""
    (x0, y0), (x1, y1) = corners.T - 0.5, np.roll(corners, -1, axis=0).T - 0.5
    y = np.arange(size[0])[:, np.newaxis]
    rows, edges = np.nonzero((y0 < y) != (y1 < y))
    crossings = x0[edges] + (rows - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    flips = np.zeros((size[0], size[1] + 1), bool)
    np.logical_xor.at(flips, (rows, (np.floor(crossings) + 1).clip(0, size[1]).astype(int)), True)
    return np.logical_xor.accumulate(flips, axis=1)[:, :-1]


def _unpacked(text: str) -> list[int]:
    """Read COCO's text form of run lengths.

    A character holds five bits, and a sixth if more follow. From the fourth on, a number is the
    difference from the run before the last.
    """
    runs: list[int] = []
    number = shift = 0
    for code in (ord(character) - 48 for character in text):
        number, shift = number | (code & 31) << shift, shift + 5
        if not code & 32:
            number -= (1 << shift) * bool(code & 16)
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs
