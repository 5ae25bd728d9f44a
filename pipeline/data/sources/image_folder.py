"""Images in class folders, with or without split folders above them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

import datasets

from pipeline.data.labels.matching import natural_order
from pipeline.data.sampling import SPLIT_NAMES
from pipeline.data.sources.splits import DatasetSplit, Split
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.image import image_suffixes

_NOTES = {".txt", ".md", ".json", ".jsonl", ".csv", ".tsv", ".xml", ".yaml", ".py"}
_OTHER_PICTURES = re.compile(
    r"\.(hei[cf]s?|hif|jx[lr]|raw|dng|cr[23w]|nef|arw|raf|orf|rw2|psd|svg|eps|tga|pcx|ico|exr|hdr|dcm)"
)


def left_out(root: Path, files: Iterable[Path], may_skip: bool) -> list[str]:
    """Return warnings about pictures in other formats, and about folders that hold no image."""
    readable = image_suffixes()
    found = Counter((file.parent.relative_to(root), file.suffix.lower()) for file in files)
    used = {up for at, suffix in found if suffix in readable for up in (at, *at.parents)}
    above_classes = {at.parent for at, suffix in found if suffix in readable}
    lost, classes = [], []
    for (folder, suffix), count in found.items():
        is_picture = _OTHER_PICTURES.fullmatch(suffix)
        is_class = folder not in used and folder.parent in above_classes
        if is_picture or (is_class and suffix not in _NOTES):
            lost.append(f"{folder / '*'}{suffix} ({count})")
            classes += lost[-1:] if is_picture and is_class else []
    if classes and not may_skip:
        raise PipelineError(
            f"data: a class folder holds only images in an unreadable format: {listing(classes)}. "
            "Convert them to JPEG or PNG, or set data.skip_unreadable to leave them out."
        )
    return [f"Files in no readable image format were left out: {listing(lost, 20)}."] * bool(lost)


def image_splits(
    root: Path, images: Iterable[Path], named: set[str], notes: Sequence[str] = ()
) -> dict[str, Split]:
    """Read a folder of images. ``named`` holds the split names that the recipe uses.

    The ``imagefolder`` loader is not used because it guesses splits from any part of a path, and so
    takes the class ``bullet_train`` for training data.
    """
    # Runs of images in one folder. As text, a path takes a fifth of the memory.
    runs = groupby(images, lambda image: image.parts[len(root.parts) : -1])
    folders = [(parts, [*map(str, run)]) for parts, run in runs]
    tops = {parts[0] for parts, _ in folders if parts}
    known = SPLIT_NAMES | {name.lower() for name in named}
    split_like = {top for top in tops if top.lower() in known}
    # One folder called "train" among class folders is the vehicle.
    nested = any(len(parts) > 1 and parts[0] in split_like for parts, _ in folders)
    has_splits = nested or len(split_like) > 1 or (bool(tops) and tops == split_like)
    members: dict[str, list[tuple[str, str | None]]] = {}
    for parts, run in folders:
        if has_splits and not parts:
            continue
        split, below = (parts[0], parts[1:]) if has_splits else ("all", parts)
        members.setdefault(split, []).extend((image, below[0] if below else None) for image in run)
    # Splits may hold different classes, so positions come from all of them together.
    names = natural_order({name for rows in members.values() for _, name in rows if name})
    return {split: _split(rows, names, notes) for split, rows in members.items()}


def _split(rows: list[tuple[str, str | None]], names: list[str], notes: Sequence[str]) -> Split:
    labelled = [(image, name) for image, name in rows if name]
    if labelled and len(labelled) < len(rows) / 2:
        raise PipelineError(
            f"data: {Path(labelled[0][0]).parents[1]} mixes loose images with class folders"
        )
    rows = list(labelled or rows)
    columns: dict[str, list[object]] = {"image": [image for image, _ in rows]}
    features = {"image": datasets.Image()}
    if labelled:
        positions = {name: index for index, name in enumerate(names)}
        columns["label"] = [positions[name] for _, name in labelled]
        features["label"] = datasets.ClassLabel(names=names)
    return DatasetSplit(datasets.Dataset.from_dict(columns, datasets.Features(features)), notes)
