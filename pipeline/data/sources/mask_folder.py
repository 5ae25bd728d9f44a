"""Images with a mask each, which has the image's name in another folder or with a suffix."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import datasets

from pipeline.data.sampling import PREFERRED_SPLITS, SPLIT_NAMES
from pipeline.data.sources.files import visible_files
from pipeline.data.sources.source import Source
from pipeline.data.sources.splits import DatasetSplit, Split
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.image import image_suffixes

_MASK_WORDS = (
    "masks?|labels?|annotations?|anns?|annot|gts?|groundtruths?|truth|segs?|segmentations?"
    "|segmentationclass|gtfine|trimaps?|targets?|depths?"
)
_MASK_FOLDER = re.compile(f"(train|val|test)?({_MASK_WORDS})")
_MASK_SUFFIX = re.compile(f"[-_. ](gtfine_label(train)?ids|{_MASK_WORDS})$")
_IMAGE_FOLDER = re.compile("(train|val|test|jpeg)?(images?|imgs?|photos?|frames?|inputs?|rgb)")
_IMAGE_SUFFIX = re.compile("[-_. ](images?|img|leftimg8bit|rgb|sat)$")
# The other pictures that Pascal VOC and Cityscapes keep beside their masks.
_NEITHER = re.compile("segmentationobject/|_gtfine_(color|instanceids)$")
_ARRAYS = {".npy", ".npz"}
_LISTS = Path("ImageSets", "Segmentation")


def with_masks(source: Source, ignored: set[Path]) -> Source:
    """Read a local folder as images and masks if it has masks, and else as before."""
    root = Path(source.name)
    if source.hook or not (root.is_absolute() and root.is_dir()):
        return source

    def open_splits(scratch: Path) -> Mapping[str, Split]:
        suffixes = image_suffixes()
        files = [file for file in visible_files(root, ignored) if file.suffix.lower() in suffixes]
        return _splits(root, files) or source.open(scratch)

    return replace(source, fingerprint=[source.fingerprint, "masks"], open=open_splits)


def refuse_unread_masks(root: Path) -> None:
    """Refuse a folder of images whose masks lie beside it, or are in NumPy's files."""
    suffixes = image_suffixes() | _ARRAYS
    # The masks of val/images are in val/masks, and those of images/val in masks/val.
    for base in (root, root.parent):
        named = (x for x in base.parent.glob("*/") if _MASK_FOLDER.fullmatch(x.name.lower()))
        folders = {root, *filter(Path.is_dir, (x / root.relative_to(base) for x in named))}
        files = [x for y in folders for x in visible_files(y, ()) if x.suffix.lower() in suffixes]
        images, masks = _sorted(base.parent, sorted(files))
        for mask in (masks[name][0] for name in images if name in masks):
            cause = f"lie outside data.source. Name the folder that holds both, {base.parent}"
            if mask.suffix.lower() in _ARRAYS:
                cause = "are NumPy files. Save each as a grey PNG of class numbers"
            elif mask.is_relative_to(root):
                continue
            raise PipelineError(
                f"data: the masks, such as {mask}, {cause}, or set data.labels to 'none'."
            )


def _words(file: Path, root: Path) -> list[str]:
    return re.findall(r"[^\W_]+", " ".join(file.relative_to(root).parts[:-1]).lower())


def _splits(root: Path, files: Sequence[Path]) -> dict[str, Split]:
    images, masks = _sorted(root, files)
    if not masks:
        _refuse_namesakes(root, images)
        return {}
    pairs = _paired(root, images, masks)
    if not any(pairs.values()):
        example = next(iter(masks.values()))[0]
        raise PipelineError(
            f"data: no mask, such as {example}, has the name of an image"
            + (f", such as {next(iter(pairs))}" if pairs else ". Name the folder that holds both")
        )
    members = defaultdict(list)
    for image, mask in pairs.items():
        members[_split_of(image, root)].append((image, mask))
    for listed in (x for x in root.glob(f"**/{_LISTS}/*.txt") if x.stem in SPLIT_NAMES):
        names = {*listed.read_text("utf-8-sig").split()}
        members[listed.stem] = [pair for pair in pairs.items() if pair[0].stem in names]
    bare = [name for name, rows in members.items() if rows and not any(mask for _, mask in rows)]
    for name in bare:
        # A test split often comes without its masks, and is then only left out.
        if name in PREFERRED_SPLITS["evaluation"] and not name.startswith("test"):
            raise PipelineError(
                f"data: no image of the split {name!r} has a mask, such as {members[name][0][0]}. "
                "Add the masks, or name the folder of a split that has them."
            )
    return {
        name: _split(rows)
        for name, rows in members.items()
        if rows and (name not in bare or name in PREFERRED_SPLITS["calibration"])
    }


def _refuse_namesakes(root: Path, images: Mapping[str, list[Path]]) -> None:
    """Refuse what may be masks in a folder of an unusual name, which would be read as images."""
    for namesakes in images.values():
        sure = [x for x in namesakes if any(map(_IMAGE_FOLDER.fullmatch, _words(x, root)))]
        for image, other in product(sure, (x for x in namesakes if x not in sure)):
            if _split_of(image, root) == _split_of(other, root):
                raise PipelineError(
                    f"data: {other} may be the mask of {image}. If it is, rename its folder to "
                    "masks; otherwise name only the folder of the images."
                )


def _sorted(
    root: Path, files: Sequence[Path]
) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
    """Tell the images from the masks, and group each by its name without any suffix."""
    images, masks = defaultdict[str, list[Path]](list), defaultdict[str, list[Path]](list)
    # A word in every path, as in segmentation/images and segmentation/masks, tells nothing.
    shared = set.intersection(*({*_words(file, root)} for file in files)) if files else set()
    for file in files:
        stem = file.stem.lower()
        if _NEITHER.search(f"{file.parent.name.lower()}/{stem}"):
            continue
        is_mask = any(_MASK_FOLDER.fullmatch(x) for x in {*_words(file, root)} - shared)
        kind = masks if is_mask or _MASK_SUFFIX.search(stem) else images
        name = _IMAGE_SUFFIX.sub("", _MASK_SUFFIX.sub("", stem))
        kind[name.removesuffix(".jpg").removesuffix(".png")].append(file)
    return images, masks


def _paired(
    root: Path, images: Mapping[str, list[Path]], masks: Mapping[str, list[Path]]
) -> dict[Path, Path | None]:
    """Give each image the mask of its name, in its split, whose folders are most like its own."""

    def likeness(image: Path, mask: Path) -> tuple[int, bool]:
        shared = {*_words(image, root)} & {*_words(mask, root)}
        return len(shared), mask.stem.lower().endswith("trainids")

    pairs: dict[Path, Path | None] = {}
    for name, namesakes in images.items():
        for image in namesakes:
            splits = (_split_of(image, root), "all")
            own = {
                x: likeness(image, x) for x in masks.get(name, ()) if _split_of(x, root) in splits
            }
            best = [mask for mask, rank in own.items() if rank == max(own.values())]
            if best[1:]:
                raise PipelineError(f"data: the mask of {image} may be {listing(map(str, best))}")
            pairs[image] = best[0] if best else None
    owners: dict[Path, Path] = {}
    for image, mask in pairs.items():
        if mask and owners.setdefault(mask, image) != image:
            raise PipelineError(f"data: {mask} may be the mask of {owners[mask]} or of {image}")
    return pairs


def _split_of(file: Path, root: Path) -> str:
    words = (re.sub(r"(annot|\d+)$", "", word) for word in reversed(_words(file, root)))
    return next((word for word in words if word in SPLIT_NAMES), "all")


def _split(rows: Sequence[tuple[Path, Path | None]]) -> Split:
    labelled, notes = [row for row in rows if row[1]], []
    if labelled and (lone := [image.name for image, mask in rows if not mask]):
        notes = [f"Images without a mask were left out, {len(lone)} in all: {listing(lone, 5)}."]
    columns = {"image": [str(image) for image, _ in labelled or rows]}
    if labelled:
        columns["label"] = [str(mask) for _, mask in labelled]
    features = datasets.Features({name: datasets.Image() for name in columns})
    return DatasetSplit(datasets.Dataset.from_dict(columns, features), notes)
