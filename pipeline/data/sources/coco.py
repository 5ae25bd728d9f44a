"""Images with COCO's annotation files, wherever a labelling tool has put the two."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import datasets
from PIL import Image, ImageOps

from pipeline.core.fingerprint import listing_digest
from pipeline.data.sampling import PREFERRED_SPLITS, split_in_name
from pipeline.data.sources.files import visible_files
from pipeline.data.sources.source import Source
from pipeline.data.sources.splits import DatasetSplit, Split
from pipeline_runtime.errors import PipelineError, failing_as, listing
from pipeline_runtime.modalities.image import image_suffixes

_USUAL_NAME = re.compile(r"instances|annotation|coco|^labels$|^result$", re.IGNORECASE)
_OTHER_TASKS = re.compile(r"captions|person_keypoints|image_info|panoptic|stuff", re.IGNORECASE)
# Of the rest, outlines alone would take gigabytes.
_FIELDS = {
    *("images", "annotations", "categories", "id", "name", "file_name", "width", "height"),
    *("image_id", "category_id", "bbox", "iscrowd", "counts", "size"),
}


def with_annotations(source: Source, ignored: set[Path], has_outlines: bool = False) -> Source:
    """Read a local source as COCO data if it has annotation files, and else return it unchanged.

    With ``has_outlines``, each object keeps its polygons or its run lengths, as JSON.
    """
    path = Path(source.name)
    if source.hook or not path.is_absolute():
        return source
    if path.is_dir():

        def open_splits(scratch: Path) -> Mapping[str, Split]:
            files = _annotation_files(path, ignored)
            if not files:
                return source.open(scratch)
            return _Splits(files, _images(path, ignored), has_outlines)

        content = [source.fingerprint, "COCO", has_outlines]
        return replace(source, fingerprint=content, open=open_splits)
    if path.suffix.lower() != ".json":
        return source
    images = _images(path.parents[path.parent.name.lower().startswith("annotation")], ignored)
    splits = _Splits([path], images, has_outlines)
    content = [source.fingerprint, listing_digest(filter(Path.exists, images)), has_outlines]
    return replace(source, fingerprint=content, open=lambda scratch: splits)


def _images(root: Path, ignored: set[Path]) -> list[Path]:
    suffixes = image_suffixes()
    return [file for file in visible_files(root, ignored) if file.suffix.lower() in suffixes]


def _annotation_files(root: Path, ignored: set[Path]) -> list[Path]:
    """Find the annotation files. One with a usual name counts even if it is damaged."""
    files = [file for file in visible_files(root, ignored) if file.suffix.lower() == ".json"]
    files = [file for file in files if not _OTHER_TASKS.match(file.name)]
    return [
        file
        for file in files
        if _USUAL_NAME.search(file.stem)
        or (split_in_name(file) and file.parent.name.lower().startswith("annotation"))
        or file.stem.lower() == split_in_name(file)
        or all(key in file.read_bytes() for key in (b'"images"', b'"file_name"'))
    ]


class _Splits(Mapping[str, Split]):
    """Reads each split only when it is asked for, because COCO's training file has 450 MB."""

    def __init__(self, files: Sequence[Path], images: Sequence[Path], has_outlines: bool) -> None:
        self._has_outlines = has_outlines
        self._images, self._files = images, defaultdict[str, list[Path]](list)
        for file in files:
            self._files[split_in_name(file) or file.stem].append(file)
        # COCO's archive of annotations has the training split's too, whatever was downloaded.
        pictured = {split_in_name(folder / "_") for folder in {image.parent for image in images}}
        if None not in pictured and pictured & self._files.keys():
            for name in set(PREFERRED_SPLITS["calibration"]) - pictured:
                self._files.pop(name, None)
        for name, several in [*self._files.items()]:
            if several[1:]:
                # Such as val2014 and val2017, which only the recipe can choose between.
                stems = {file.stem for file in self._files.pop(name)}
                for file in several:
                    own = file.stem if len(stems) == len(several) else file.parent.name
                    self._files[own].append(file)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, name: str) -> Split:
        file, *others = self._files[name]
        if others:
            names = listing(map(str, self._files[name]))
            raise PipelineError(f"data.source: name one of the annotation files {names}")
        problem = f"data: {file} is not a COCO annotation file"
        with failing_as(problem, (OSError, ValueError, TypeError, AttributeError)):
            try:
                return _split(file, self._images, self._has_outlines)
            except KeyError as error:
                raise PipelineError(f"{problem}: an entry has no {error}") from error


def _split(file: Path, on_disk: Sequence[Path], has_outlines: bool) -> Split:
    def needed(entry: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in entry.items() if key in _FIELDS}
        outline = has_outlines and entry.get("segmentation")
        return kept | {"outline": json.dumps(outline, separators=(",", ":"))} if outline else kept

    content = json.loads(file.read_bytes(), object_hook=needed)
    if not (isinstance(content, dict) and (images := content.get("images"))):
        raise ValueError("it lists no images")
    paths = _locate([image["file_name"] for image in images], on_disk, file)
    sizes = [_size(image, path) for image, path in zip(images, paths, strict=True)]
    columns: dict[str, list[Any]] = {"image": [*map(str, paths)]}
    features: dict[str, Any] = {"image": datasets.Image()}
    # A test split has none.
    if content.get("annotations"):
        categories = sorted(content["categories"], key=lambda x: str(x["id"]).zfill(20))
        names = list(dict.fromkeys(str(category["name"]) for category in categories))
        positions = {str(x["id"]): names.index(str(x["name"])) for x in categories}
        columns["width"], columns["height"] = map(list, zip(*sizes, strict=True))
        is_outlined = any("outline" in entry for entry in content["annotations"])
        texts = ("outline", "category_id") if is_outlined else ()
        columns["objects"] = _objects(images, content["annotations"], positions, texts)
        features |= dict.fromkeys(("width", "height"), datasets.Value("float64"))
        features["objects"] = {
            "bbox": datasets.List(datasets.List(datasets.Value("float64"))),
            "category": datasets.List(datasets.ClassLabel(names=names)),
            "iscrowd": datasets.List(datasets.Value("bool")),
            **dict.fromkeys(texts, datasets.List(datasets.Value("large_string"))),
        }
    return DatasetSplit(datasets.Dataset.from_dict(columns, datasets.Features(features)))


def _objects(
    images: list[dict[str, Any]],
    annotations: list[dict[str, Any]],
    positions: Mapping[str, int],
    texts: Sequence[str],
) -> list[dict[str, list[Any]]]:
    """Gather each image's objects. ``texts`` names further fields, which are kept as text."""
    fields = ("bbox", "category", "iscrowd", *texts)
    found: dict[str, dict[str, list[Any]]] = {
        str(image["id"]): {field: [] for field in fields} for image in images
    }
    if len(found) < len(images):
        raise ValueError("two images have the same id")
    for entry in annotations:
        which = f"annotation {entry.get('id', '')}".strip()
        for field, known in (("image_id", found), ("category_id", positions)):
            if str(entry[field]) not in known:
                raise ValueError(f"{which} has the {field} {entry[field]!r}, which is not listed")
        # Tools that draw only outlines may write no box.
        box = [*map(float, (entry.get("bbox") or [0] * 4) if texts else entry["bbox"])]
        if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
            raise ValueError(f"{which} has the bbox {box}, and not [left, top, width, height]")
        row = found[str(entry["image_id"])]
        row["bbox"].append(box)
        row["category"].append(positions[str(entry["category_id"])])
        row["iscrowd"].append(bool(int(entry.get("iscrowd") or 0)))
        for field in texts:
            row[field].append(str(entry.get(field, "null")))
    return list(found.values())


def _size(image: Mapping[str, Any], path: Path) -> tuple[float, float]:
    size = float(image.get("width") or 0), float(image.get("height") or 0)
    if min(size) > 0:
        return size
    with Image.open(path) as opened:
        return ImageOps.exif_transpose(opened).size


def _locate(names: Sequence[str], on_disk: Sequence[Path], file: Path) -> list[Path]:
    """Find a split's images, all in one folder, so that no other split's replaces a missing one."""
    by_name = defaultdict(list)
    for path in on_disk:
        by_name[path.name].append(path)
    given = [PurePosixPath(name.replace("\\", "/")).parts for name in names]
    # Some tools write a path on the machine that they ran on.
    for wanted in (given, [parts[-1:] for parts in given]):
        counts = Counter(
            path.parents[len(parts) - 1]
            for parts in wanted
            for path in by_name[parts[-1]]
            if path.parts[-len(parts) :] == parts
        )
        own = split_in_name(file)
        ranks = {
            folder: (
                own is not None and own in (split_in_name(folder), split_in_name(folder / "_")),
                count,
                folder.is_relative_to(file.parent),
            )
            for folder, count in counts.items()
        }
        best = [folder for folder, rank in ranks.items() if rank == max(ranks.values())]
        if best[1:]:
            folders = listing(map(str, best))
            raise PipelineError(f"data: the images of {file} may be those in any of {folders}")
        if best:
            return [best[0].joinpath(*parts) for parts in wanted]
    raise PipelineError(f"data: no image that {file} lists was found, such as {names[0]!r}")
