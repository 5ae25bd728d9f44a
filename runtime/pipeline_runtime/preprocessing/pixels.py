"""Images of any mode as the 8-bit grey or RGB that models are trained on."""

from typing import Any

import numpy as np
from PIL import Image

from pipeline_runtime.errors import PipelineError

# Pillow does not say what white is in these modes. The least that holds every value is taken.
_WHITES = {"I": (255, 65535), "F": (1, 255, 65535)}
_OVERSHOOT = 0.25
"""How far past black and white resampling may take floats, as a fraction of white."""


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


class _Deep(Image.Image):
    def convert(self, mode: str | None = None, *arguments: Any, **options: Any) -> Image.Image:
        source = self if (mode or "I").startswith(("I", "F")) else eight_bit(self)
        return Image.Image.convert(source, mode, *arguments, **options)

    def _new(self, core: Any) -> Image.Image:
        """Keep the scaling in resized, cropped and copied images, which Pillow makes here."""
        return scaling(super()._new(core))


def scaling(image: Image.Image) -> Image.Image:
    """Make an image of more than 8 bits scale its values in ``convert``. Leave others alone."""
    if is_deep(image):
        image = image.copy() if type(image) is not Image.Image else image
        image.__class__ = _Deep
    return image


def eight_bit(image: Image.Image) -> Image.Image:
    """Scale an image of more than 8 bits to 8. Pillow's own conversion would clip it."""
    if not is_deep(image):
        return image
    values = np.asarray(image)
    low, high = values.min(), values.max()
    slack = _OVERSHOOT if image.mode == "F" else 0
    whites = _WHITES.get(image.mode, [65535])
    white = next((w for w in whites if -slack * high <= low and high <= (1 + slack) * w), None)
    if white is None:
        raise PipelineError(
            f"the image's values run from {low:g} to {high:g}, so its black and white are unknown. "
            "Scale it in a pre-process hook."
        )
    scaled = values // 256 if white == 65535 else np.rint(values * (255 / white))
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))


def from_integers(values: np.ndarray) -> Image.Image:
    """Return the picture in an array of whole numbers, with its channels first, last or absent."""
    pixels = np.atleast_3d(values[0] if values.ndim == 4 and len(values) == 1 else values)
    first, last = pixels.shape[0], pixels.shape[2]
    if (first == 3 != last) or (first in (1, 4) and last not in (1, 3, 4)):
        pixels = np.moveaxis(pixels, 0, -1)
    if values.ndim < 2 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise PipelineError(f"expected an image, but got integers of shape {list(values.shape)}")
    is_deep = pixels.max() > 255
    # Ten or twelve bits would come out nearly black.
    if pixels.min() < 0 or (is_deep and not 2**12 <= pixels.max() < 2**16):
        raise PipelineError(
            f"the image's values run from {pixels.min()} to {pixels.max()}, so its black and white "
            "are unknown. Scale it to 8 bits."
        )
    pixels = (pixels // 256 if is_deep else pixels).astype(np.uint8)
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
