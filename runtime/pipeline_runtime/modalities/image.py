"""Pictures, from files, bytes, Pillow or arrays of integers."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from pipeline_runtime.errors import PipelineError, failing_as, kind_of, listing
from pipeline_runtime.modalities.base import ModalityName, Reader, Setting
from pipeline_runtime.modalities.columns import require_column
from pipeline_runtime.paths import from_home
from pipeline_runtime.preprocessing.depth import note_white, open_image
from pipeline_runtime.preprocessing.pixels import from_integers, plain_colours, scaling
from pipeline_runtime.signature import TensorSpec

_ORIENTATION = 0x0112
_PHOTO_FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "MPO", "PNG", "PPM", "TIFF", "WEBP"}


def image_suffixes() -> set[str]:
    return {s for s, kind in Image.registered_extensions().items() if kind in _PHOTO_FORMATS}


class ImageReader(Reader):
    name: ModalityName = "image"
    is_slow = True
    # A column of that name may as well hold pictures.
    may_hold_inputs = False

    @property
    def suffixes(self) -> list[str]:
        return sorted(image_suffixes())

    def is_one_input(self, inputs: Any) -> bool:
        shape = list(getattr(inputs, "shape", ()))
        return len(shape) == 2 or (len(shape) == 3 and (shape[0] == 3 or shape[2] in (1, 3, 4)))

    def detached(self, item: Any) -> Any:
        if not isinstance(item, Image.Image):
            return item
        with failing_as("cannot read the image"):
            copy = ImageOps.exif_transpose(item)
            note_white(copy, getattr(item, "filename", None))
            return copy

    def row_of(self, item: Any) -> dict[str, Any]:
        if isinstance(item, str | os.PathLike | bytes):
            name, file = ("", item) if isinstance(item, bytes) else (f" {item}", from_home(item))
            with failing_as(f"cannot read the image{name}"), open_image(file) as opened:
                opened.load()
                note_white(opened, file)
                item = upright(opened)
        if not isinstance(item, Image.Image):
            raise PipelineError(f"expected an image or the path of one, not {item!r:.60}")
        return {"image": scaling(plain_colours(item))}

    def raw_in(self, values: np.ndarray, spec: TensorSpec, processor: Callable[[], Any]) -> Any:
        return from_integers(values) if values.dtype.kind in "iu" else None

    def samples(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        for _, image, label in labelled_images(rows, setting):
            yield processor(upright(image)) if isinstance(image, Image.Image) else image, label


def upright(image: Image.Image) -> Image.Image:
    """Apply an image's EXIF orientation. Unlike Pillow, do not copy one that is upright."""
    is_turned = image.getexif().get(_ORIENTATION, 1) != 1
    return ImageOps.exif_transpose(image) if is_turned else image


def _image_in(row: Mapping[str, Any], input_name: str, column: str | None) -> Any:
    """Return the row's image, or an array that is already the model's input."""
    if column:
        return row[require_column(row, column, "image_column")]
    if input_name in row:
        return row[input_name]
    images = [name for name, value in row.items() if isinstance(value, Image.Image)]
    if len(images) > 1:
        raise PipelineError(f"data.image_column: name one of {listing(images)}")
    if not images:
        endings = tuple(image_suffixes())
        if any(isinstance(x, str) and x.lower().endswith(endings) for x in row.values()):
            raise PipelineError("data.source: name the folder of the images, and not their table")
        raise PipelineError(
            f"data: the source has no images and no array named after the model's input "
            f"{input_name!r}; it holds {listing(name for name in row if name != 'label')}"
        )
    return row[images[0]]


def labelled_images(rows: Any, setting: Setting) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each row's content, the image or array in it, and its label."""
    input_name, column = setting.model.names[0], setting.options.image_column
    for row in rows:
        if not isinstance(row, Mapping) and not (isinstance(row, tuple | list) and len(row) == 2):
            raise PipelineError(f"data: expected a dict or (image, label), but got {kind_of(row)}")
        content, label = (row, row.get("label")) if isinstance(row, Mapping) else row
        image = _image_in(content, input_name, column) if isinstance(content, Mapping) else content
        yield content, image, label
