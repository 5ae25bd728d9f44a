"""An image's mask: from a picture or an array, as people save them, to the model's classes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from pipeline.data.labels.matching import Labels, declared_class
from pipeline.data.options import DataOptions
from pipeline.data.preprocessing.label_rule import DenseLabels, LabelRule
from pipeline_runtime.batching import Arrays
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.columns import MASK_COLUMNS, find_column, require_column
from pipeline_runtime.signature import Signature

if TYPE_CHECKING:
    from pipeline.data.sources.splits import Split

WHITE = 255
_COLOUR = 1 << 24
"""Is added to the number of a colour, to tell it from a grey."""
# JPEG and smooth resizing leave greys, but only along the edges.
_NEAR, _LEAST_PURE = 48, 0.9
_MOST_VALUES = 64
# Bicubic resizing overshoots white.
_MOST_SCALED = 1.25


def class_limit(model: Signature) -> int:
    """Return the number of classes. A model that gives only class numbers does not show it."""
    return model.class_count or WHITE


def void(model: Signature) -> int:
    """Return the number for a pixel that has no label."""
    return WHITE if class_limit(model) <= WHITE else -1


def mask_column(row: Mapping[str, Any], model: Signature, options: DataOptions) -> str | None:
    """Find the column of a row's mask: by its name, or as the picture that is not the image."""
    # A loader's label has another name by now.
    if named := options.label_column:
        return find_column(row, [named, "label"]) or require_column(row, named, "label_column")
    inputs = {*model.names, options.image_column, "image"}
    maps = [name for name, cell in row.items() if name not in inputs and _is_map(cell)]
    others = [name for name in maps if isinstance(row[name], Image.Image)]
    has_image = any(name in row for name in inputs)
    return find_column(maps, MASK_COLUMNS) or (
        others[0] if has_image and len(others) == 1 else None
    )


def _is_map(cell: Any) -> bool:
    if isinstance(cell, list):
        return bool(cell) and isinstance(cell[0], list)
    return isinstance(cell, Image.Image) or len(getattr(cell, "shape", ())) > 1


def as_numbers(label: Any, model: Signature) -> Any:
    """Return a mask as one number for each pixel, or anything else as it is."""
    if isinstance(label, Image.Image):
        return _in_picture(label, model)
    if (mask := np.asarray(label)).ndim != 3 or mask.dtype.kind not in "biuf":
        return mask if mask.ndim else mask.item()
    if 1 in (len(mask), mask.shape[2]):
        return mask[0] if len(mask) == 1 else mask[..., 0]
    for axis in (axis for axis in (0, 2) if mask.shape[axis] == model.class_count):
        if np.allclose(mask.sum(axis=axis), 1, atol=1e-3):
            return mask.argmax(axis=axis)
    planes = mask if len(mask) == 3 else np.moveaxis(mask, 2, 0)
    if len(planes) == 3 and (planes == planes[0]).all():
        return planes[0]
    if len(planes) == 3 and mask.dtype == np.uint8 and mask.max() > 1:
        return _colour_numbers(planes)
    raise PipelineError(
        f"a mask of shape {list(mask.shape)} does not give each pixel one of the model's "
        f"{class_limit(model)} classes. For masks that may overlap, set task to 'custom' and name "
        "a metric hook"
    )


def in_named_colours(mask: Any, options: DataOptions) -> Any:
    """Replace a palette's indices by its colours, if ``data.label_map`` names colours."""
    has_palette = isinstance(mask, Image.Image) and mask.mode == "P"
    is_named = any(key.startswith("#") for key in options.label_map)
    return mask.convert("RGBA") if has_palette and is_named else mask


def _in_picture(picture: Image.Image, model: Signature) -> np.ndarray:
    values = np.asarray(picture)
    if picture.mode == "P":
        palette = np.reshape(picture.getpalette() or [], (-1, 3))
        # GIF, or a PNG optimizer, turns greys into a palette, in any order.
        greys = palette[:, 0]
        are_classes = ((greys < class_limit(model)) | (greys == WHITE)).all()
        firsts = np.unique(greys, return_index=True)[1]
        is_packed = not np.ptp(palette, axis=1).any() and np.isin(values, firsts).all()
        return greys[values] if is_packed and are_classes else values
    if values.ndim == 2:
        return values.astype(np.uint8) if values.dtype == bool else values
    colours = np.asarray(picture.convert("RGBA"))
    if not np.ptp(colours[..., :3]) and np.ptp(colours[..., 3]):
        return colours[..., 3]
    return _colour_numbers(np.moveaxis(colours[..., :3], 2, 0))


def _colour_numbers(planes: np.ndarray) -> np.ndarray:
    red, green, blue = planes.astype(np.int32)
    return np.where((red == green) & (red == blue), red, _COLOUR | red << 16 | green << 8 | blue)


def _shown(value: int) -> str:
    return f"#{value - _COLOUR:06x}" if value >= _COLOUR else str(value)


def _value_of(key: str) -> int | None:
    """Read a key of ``data.label_map``, which is a number or a colour such as ``#804080``."""
    try:
        if key.startswith("#"):
            return int(_colour_numbers(np.array([*bytes.fromhex(key[1:])])))
        return int(key)
    except ValueError:
        return None  # the name of one of COCO's categories


def are_masks(labels: Iterable[Any], model: Signature) -> bool:
    """Tell masks from pictures and measurements, such as depth, which have many more values."""
    found, count = [np.asarray(label) for label in labels if _is_map(label)], class_limit(model)

    def is_mask(values: np.ndarray) -> bool:
        is_whole = not (values % 1).any()
        # Fewer planes than the model has scores are masks, even if JPEG or resizing spoiled them.
        is_narrower = count > 2 and np.squeeze(values).ndim < 3 and not model.gives_integers
        is_narrower |= count > 4 and is_whole and 3 in values.shape
        if is_narrower or len(np.unique(values)) <= min(3 * (count + 1), _MOST_VALUES):
            return True
        # Floats have not been through JPEG, and may be a picture that is mostly black.
        greys, near = (values, _NEAR) if is_whole else (values * WHITE, _NEAR / 3)
        return count == 2 and _is_pure(*np.unique(greys, return_counts=True), near)

    are_maps = all(x.ndim in (2, 3) and x.dtype.kind in "biuf" for x in found)
    return bool(found) and are_maps and all(map(is_mask, found))


def _is_pure(greys: np.ndarray, counts: np.ndarray, near: float = _NEAR) -> bool:
    """Tell whether nearly all pixels are black or white."""
    is_pure = (np.abs(greys) <= near) | (np.abs(greys - float(WHITE)) <= near)
    return bool(greys.max() > WHITE / 2 and counts[is_pure].sum() >= _LEAST_PURE * counts.sum())


def _settle(masks: Sequence[Any], model: Signature, options: DataOptions) -> Callable[[Any], Any]:
    """Decide what the masks' numbers mean. One mask alone does not show whether 255 is a class."""
    # ToTensor divides a mask by 255, as it does an image.
    is_scaled = any((np.asarray(x) % 1).any() for x in masks if x.dtype.kind == "f")

    def whole(mask: Any) -> np.ndarray:
        mask = np.asarray(mask)
        if not is_scaled:
            return mask.astype(np.int64)
        if mask.max() > _MOST_SCALED:
            raise PipelineError(
                "data: the masks hold fractions, and no class numbers. Resize masks with "
                "nearest-neighbour interpolation. If they are no masks, set task to 'custom'."
            )
        return np.where(mask <= -1, mask, np.rint(mask.clip(0, 1) * WHITE)).astype(np.int64)

    pixels: dict[int, int] = {}
    for mask in masks:
        for value, count in zip(*np.unique(whole(mask), return_counts=True), strict=True):
            pixels[int(value)] = pixels.get(int(value), 0) + int(count)
    values = sorted(pixels)
    table = np.array(_classes(values, [pixels[x] for x in values], model, options), np.int32)
    return lambda mask: table[np.searchsorted(values, whole(mask))]


def _classes(
    values: list[int], counts: list[int], model: Signature, options: DataOptions
) -> list[int]:
    """Return each value's class. A value that is ignored stays, for a metric hook to find."""
    limit = class_limit(model)
    unlabelled = {void(model), model.ignore_index}
    declared = {_value_of(k): declared_class(k, x, model) for k, x in options.label_map.items()}
    offset = options.label_offset or 0
    own = {x: n for x, n in zip(values, counts, strict=True) if x >= 0}
    if limit == 2 and own and not (declared or offset or {*own} <= {0, 1, options.ignore_index}):
        if len({*own} - {0}) == 1:
            declared = {max(own): 1}
        elif len(own) > 3 and max(own) <= WHITE and _is_pure(*np.array([*own.items()]).T):
            declared = {value: int(value > WHITE / 2) for value in own}

    def class_of(value: int) -> int:
        if value in declared:
            return declared[value]
        if value < 0 or (value >= limit and value in unlabelled):
            return value
        return value + offset if value + offset >= 0 else void(model)

    classes = [*map(class_of, values)]
    pairs = [*zip(values, classes, strict=True)]
    require_clear_ignore_index(pairs, model, options)
    if strays := [_shown(old) for old, new in pairs if new >= limit and new not in unlabelled]:
        raise PipelineError(
            f"data: the masks hold {listing(strays, limit=8)}, but the model has {limit} classes, "
            "counted from 0. Set data.label_map to say what these stand for, data.ignore_index to "
            "leave one out, or data.label_offset to -1 if the masks count from 1."
        )
    _require_complete_map(pairs, {x: n for x, n in declared.items() if x is not None}, model)
    if not any(0 <= new < limit and new != model.ignore_index for new in classes):
        raise PipelineError(
            "data: every pixel of the masks is ignored. Check data.ignore_index, and set "
            "data.label_offset to 0 if the model's processor should not reduce the labels."
        )
    return classes


def _require_complete_map(
    renumbered: Sequence[tuple[int, int]], declared: Mapping[int, int], model: Signature
) -> None:
    """Refuse values that ``data.label_map`` leaves out, where they may not be class numbers."""
    classes = {*range(class_limit(model))} - {model.ignore_index}
    left = {old: new for old, new in renumbered if old not in declared and new in classes}
    names_colours = max(declared, default=0) >= _COLOUR
    if names_colours and any(left) and max(old for old, _ in renumbered) < _COLOUR:
        raise PipelineError("data.label_map: it names colours, but the masks hold numbers")
    if joined := [_shown(old) for old, new in left.items() if new in declared.values()]:
        raise PipelineError(
            f"data.label_map: it does not list the masks' {listing(joined, limit=8)}, which would "
            f"join classes that it gives to other values. Map each to its class, or to "
            f"{void(model)} to ignore it."
        )


def require_clear_ignore_index(
    renumbered: Iterable[tuple[int, int]], model: Signature, options: DataOptions
) -> None:
    """Refuse a ``data.ignore_index`` that names other pixels before a renumbering than after it."""
    for old, new in renumbered:
        if old != new == options.ignore_index and 0 <= new < class_limit(model):
            raise PipelineError(
                f"data.ignore_index: it could mean the masks' {new}, or the class {new} that their "
                f"{_shown(old)} becomes. Remove it: what falls below 0 is ignored anyway, and so "
                f"is what data.label_map turns into {void(model)}."
            )


def _is_label(label: Any, sample: Arrays, model: Signature) -> bool:
    return isinstance(label, np.ndarray) and label.ndim == 2 and label.dtype.kind in "biuf"


def _read(split: "Split", model: Signature, options: DataOptions) -> Labels | None:
    from pipeline.tasks.segmentation.outlines import masks_of_objects

    return masks_of_objects(split, model, options, void(model))


MASKS = LabelRule(
    "a mask, with a class for each pixel",
    _is_label,
    is_stratified=False,
    dense=DenseLabels(as_numbers, _read, _settle),
)
