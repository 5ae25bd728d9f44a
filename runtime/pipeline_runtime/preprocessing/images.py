"""Resizing, cropping and normalizing a picture, with Pillow and NumPy."""

import numpy as np
from PIL import Image

from pipeline_runtime.preprocessing.pixels import with_channels
from pipeline_runtime.preprocessing.resampling import FILTERS, resampled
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
        planes = resized(with_channels(image, spec.channels), spec)
        planes = _cropped(planes, spec.crop, spec.rounds_crop) if spec.crop else planes
        planes = planes[::-1] if spec.is_bgr else planes
        values = (planes.astype(np.float32, order="C") / spec.white - self._mean) / self._std
        if not spec.pad:
            return values
        below, right = np.subtract(spec.pad, values.shape[1:])
        return np.pad(values, [(0, 0), (0, below), (0, right)])


def resized(image: Image.Image, spec: ImageSpec) -> np.ndarray:
    """Return the planes of a picture that is resized in one of these ways.

    ``stretch`` gives exactly the spec's size, and ``within`` the largest picture that fits in it.
    ``shortest`` takes that size as the shorter side, and the most for the longer one if not 0.
    ``letterbox`` centres the picture in a grey frame, and ``unsmoothed`` stretches it over that.
    """
    own = image.height, image.width
    if spec.resize in ("letterbox", "unsmoothed"):
        return _planes_of(_framed(image, *spec.size, fills=spec.resize == "unsmoothed"))
    if spec.resize == "shortest":
        size = _by_shortest_side(own, *spec.size)
    elif spec.resize == "within":
        scale = min(spec.size[0] / own[0], spec.size[1] / own[1])
        size = int(own[0] * scale), int(own[1] * scale)
    else:
        size = spec.size if spec.resize == "stretch" else own
    height, width = (max(side - side % spec.multiple, spec.multiple) for side in size)
    if spec.resizes_as == "torchvision" and spec.resample in FILTERS:
        return resampled(image, height, width, spec.resample)
    return _planes_of(image.resize((width, height), spec.resample))


def _planes_of(image: Image.Image) -> np.ndarray:
    return np.stack([np.asarray(band) for band in image.split()])


def _cropped(planes: np.ndarray, size: Size, rounds: bool) -> np.ndarray:
    """Cut out the middle. A picture that is too small gets a black border."""
    margins = np.subtract(planes.shape[1:], size)
    if margins.min() < 0:
        planes = np.pad(planes, [(0, 0), *((x // 2, x - x // 2) for x in (-margins).clip(0))])
    top, left = (round(x / 2) if rounds else x // 2 for x in margins.clip(0).tolist())
    return planes[:, top : top + size[0], left : left + size[1]]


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
