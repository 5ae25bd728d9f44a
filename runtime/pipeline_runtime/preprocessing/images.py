"""Resizing, cropping and normalizing a picture, with Pillow and NumPy."""

import numpy as np
from PIL import Image

from pipeline_runtime.preprocessing.pixels import with_channels
from pipeline_runtime.preprocessing.specs import ImageSpec, Size

_GREY = 114


class ImageSteps:
    """Turns one image into one ``[channels, height, width]`` array."""

    def __init__(self, spec: ImageSpec) -> None:
        self.spec = spec
        self._mean, self._std = (
            np.array(x, np.float32)[:, None, None] for x in (spec.mean, spec.std)
        )

    def __call__(self, image: Image.Image) -> np.ndarray:
        spec = self.spec
        image = resized(with_channels(image, spec.channels), spec)
        if spec.crop:
            margins = (own - kept for own, kept in zip(image.size[::-1], spec.crop, strict=True))
            top, left = (
                round(x / 2) if spec.rounds_crop and x > 0 else int(x / 2) for x in margins
            )
            image = image.crop((left, top, left + spec.crop[1], top + spec.crop[0]))
        planes = np.moveaxis(np.atleast_3d(np.asarray(image)), -1, 0)[:: -1 if spec.is_bgr else 1]
        values = (planes.astype(np.float32, order="C") / spec.white - self._mean) / self._std
        if not spec.pad:
            return values
        below, right = np.subtract(spec.pad, values.shape[1:])
        return np.pad(values, [(0, 0), (0, below), (0, right)])


def resized(image: Image.Image, spec: ImageSpec) -> Image.Image:
    """Resize in one of these ways.

    ``stretch`` gives exactly the spec's size, and ``within`` the largest picture that fits in it.
    ``shortest`` takes that size as the shorter side, and the most for the longer one if not 0.
    ``letterbox`` centres the picture in a grey frame, and ``unsmoothed`` stretches it over that.
    """
    own = image.height, image.width
    if spec.resize in ("letterbox", "unsmoothed"):
        return _framed(image, *spec.size, fills=spec.resize == "unsmoothed")
    if spec.resize == "shortest":
        size = _by_shortest_side(own, *spec.size)
    elif spec.resize == "within":
        scale = min(spec.size[0] / own[0], spec.size[1] / own[1])
        size = int(own[0] * scale), int(own[1] * scale)
    else:
        size = spec.size if spec.resize == "stretch" else own
    height, width = (max(side - side % spec.multiple, spec.multiple) for side in size)
    return image.resize((width, height), spec.resample)


def _by_shortest_side(size: Size, shortest: float, longest: int) -> Size:
    short, long = sorted(size)
    if longest and long / short * shortest > longest:
        shortest = longest * short / long
    if short == round(shortest):
        return size
    sides = round(shortest), int(shortest * long / short)
    return sides if size[0] <= size[1] else sides[::-1]


def _framed(image: Image.Image, height: int, width: int, fills: bool) -> Image.Image:
    scale = min(width / image.width, height / image.height)
    across, down = (width, height) if fills else (max(round(x * scale), 1) for x in image.size)
    # Like OpenCV, and unlike ``resize``, this does not smooth an image that it shrinks.
    fitted = image.transform(
        (across, down), Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR
    )
    frame = Image.new(image.mode, (width, height), (_GREY,) * len(image.mode))
    frame.paste(fitted, ((width - across) // 2, (height - down) // 2))
    return frame
