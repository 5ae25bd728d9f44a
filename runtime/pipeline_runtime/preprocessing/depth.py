"""Which value is white in a picture of more than 8 bits.

Cameras and scanners put 10 or 12 bits in a file of 16, so its type does not settle that.
"""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile

from pipeline_runtime.errors import PipelineError

WHITE = "pipeline_white"
"""The key of a known white in an image's ``info``, which Pillow hands on to its copies."""

_FULL, _TWELVE_BITS = 2**16 - 1, 2**12 - 1
_OVERSHOOT = 0.25
"""How far past black and white resampling may take floats, as a fraction of white."""
_BITS_PER_SAMPLE, _MAX_SAMPLE_VALUE = 258, 281
_WIDE_COLOURS = re.compile(";16[BLN]")
_SIGNIFICANT_BITS = re.compile(rb"\0\0\0[\1-\4]sBIT([\1-\x10])")


def open_image(file: bytes | str | Path) -> ImageFile:
    return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def likely_white(values: np.ndarray) -> int | None:
    """Return the least usual white that holds the values, or ``None`` if they leave it open."""
    low, high, is_float = values.min().item(), values.max().item(), values.dtype.kind == "f"
    slack, is_16_bit = _OVERSHOOT * is_float, values.dtype.str.endswith("u2")
    whites = (1, 255, _FULL) if is_float else (_FULL,) if is_16_bit else (255, _FULL)
    white = next((w for w in whites if -slack * high <= low and high <= (1 + slack) * w), None)
    # Such a picture is either very dark or has fewer bits.
    return None if white == _FULL and 0 < high <= _TWELVE_BITS else white


def in_eight_bits(values: np.ndarray, known_white: int | None = None) -> np.ndarray:
    if (white := known_white or likely_white(values)) is None:
        raise PipelineError(
            f"the image's values run from {values.min():g} to {values.max():g}, so its black and "
            "white are unknown. Scale it to 8 bits, beforehand or in a pre-process hook."
        )
    scaled = values // 256 if white == _FULL else np.rint(values * (255 / white))
    return scaled.clip(0, 255).astype(np.uint8)


def note_white(image: Image.Image, file: bytes | str | Path | None) -> None:
    """Keep with a decoded image the white that its file states. Refuse colours that were lost."""
    if image.format == "JPEG" or not (isinstance(file, bytes) or (file and Path(file).is_file())):
        return
    with open_image(file) as header:
        if not (is_deep(header) or _WIDE_COLOURS.search(str(header.tile))):
            return
        bits, is_png = _stated_bits(header), header.format == "PNG"
    values = np.asarray(image)
    if not is_deep(image):
        # Of 16-bit colours, Pillow reads only the upper 8 bits.
        colours = values[..., :3] if values.ndim == 3 else values
        if bits != 16 and colours.max() <= _TWELVE_BITS >> 8:
            raise PipelineError(
                "the image's 16-bit colours use 12 bits at most, so its black and white are "
                "unknown. Scale it to 8 bits"
            )
    elif bits and image.mode != "F":
        # A PNG's values are meant to be scaled up to 16 bits, but not every writer does so.
        is_scaled = is_png and (values.max() >= 2**bits or (values % 2 ** (16 - bits)).max() <= 1)
        if is_scaled or 0 <= values.min() <= values.max() < 2**bits:
            image.info[WHITE] = _FULL if is_scaled else 2**bits - 1


def _stated_bits(header: Any) -> int | None:
    """Return the bits in use, where a file says more than the size of its numbers."""
    if header.format == "PPM":
        return 16  # Pillow scales the file's own white to that.
    if header.format == "PNG":
        header.fp.seek(0)
        found = _SIGNIFICANT_BITS.search(header.fp.read(header.tile[0].offset))
        return ord(found[1]) if found else None
    tags = getattr(header, "tag_v2", {})
    most = np.max(tags.get(_MAX_SAMPLE_VALUE, 0))
    stated = (bits for bits in range(8, 17) if most == 2**bits - 1)
    return next(stated, 12 if tags.get(_BITS_PER_SAMPLE) == (12,) else None)
