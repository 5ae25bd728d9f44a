"""Images of any mode as the 8-bit grey or RGB that models are trained on."""

from typing import Any

import numpy as np
from PIL import Image

from pipeline_runtime.errors import PipelineError
from pipeline_runtime.preprocessing.depth import WHITE, in_eight_bits, is_deep, likely_white


class _Deep(Image.Image):
    def convert(self, mode: str | None = None, *arguments: Any, **options: Any) -> Image.Image:
        source = self if (mode or "I").startswith(("I", "F")) else eight_bit(self)
        return Image.Image.convert(source, mode, *arguments, **options)

    def point(self, *arguments: Any, **options: Any) -> Image.Image:
        mapped = super().point(*arguments, **options)
        mapped.info.pop(WHITE, None)
        return scaling(mapped)

    def _new(self, core: Any) -> Image.Image:
        """Keep the scaling in resized, cropped and copied images, which Pillow makes here."""
        image = super()._new(core)
        image.__class__ = _Deep if is_deep(image) else Image.Image
        return image


def scaling(image: Image.Image) -> Image.Image:
    """Make an image of more than 8 bits scale its values in ``convert``. Leave others alone."""
    if is_deep(image):
        image = image.copy()
        image.__class__ = _Deep
        # The whole picture decides, since a part of it may be dark.
        image.info[WHITE] = image.info.get(WHITE) or likely_white(np.asarray(image))
    return image


def eight_bit(image: Image.Image) -> Image.Image:
    """Scale an image of more than 8 bits to 8. Pillow's own conversion would clip it."""
    if not is_deep(image):
        return image
    return Image.fromarray(in_eight_bits(np.asarray(image), image.info.get(WHITE)))


def from_integers(values: np.ndarray) -> Image.Image:
    """Return the picture in an array of whole numbers, with its channels first, last or absent."""
    pixels = np.atleast_3d(values[0] if values.ndim == 4 and len(values) == 1 else values)
    first, last = pixels.shape[0], pixels.shape[2]
    if (first == 3 != last) or (first in (1, 4) and last not in (1, 3, 4)):
        pixels = np.moveaxis(pixels, 0, -1)
    if values.ndim < 2 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise PipelineError(f"expected an image, but got integers of shape {list(values.shape)}")
    pixels = pixels if pixels.dtype == np.uint8 else in_eight_bits(pixels)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def plain_colours(image: Image.Image) -> Image.Image:
    """Return the picture without a palette, a print colour space or a fully opaque alpha."""
    if image.mode in ("1", "L", "RGB") or is_deep(image):
        return image
    colours = image.convert("RGBA" if image.has_transparency_data else "RGB")
    is_grey = image.mode == "LA" or (
        image.mode == "P" and not np.ptp(np.reshape(image.getpalette() or [], (-1, 3)), 1).any()
    )
    if colours.mode == "RGBA" and np.asarray(colours.getchannel("A")).min() < 255:
        return image if image.mode == "LA" else colours
    return colours.convert("L" if is_grey else "RGB")


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    """Return the image as 8-bit grey or RGB. Alpha is dropped, as training libraries drop it."""
    plain, mode = plain_colours(eight_bit(image)), "L" if channels == 1 else "RGB"
    return plain if plain.mode == mode else plain.convert(mode)
