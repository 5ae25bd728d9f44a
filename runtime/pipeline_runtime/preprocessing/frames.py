"""Where a whole image lands in a detector's input."""

from collections.abc import Callable

import numpy as np
from PIL import Image

PIXEL_MASK = "pixel_mask"
_MARK = np.array([[0.15, 0.25], [0.5, 0.5]])


def extent(process: Callable[[Image.Image], np.ndarray], size: tuple[int, int]) -> np.ndarray:
    """Return the box that an image covers in the model's input, as fractions of that input."""
    return _difference(process, Image.new("RGB", size, "white"))


def holds_whole_image(
    process: Callable[[Image.Image], np.ndarray], size: tuple[int, int], frame: np.ndarray
) -> bool:
    """Tell whether the frame holds the whole image, by where a mark off its centre lands."""
    marked, box = Image.new("RGB", size), (_MARK * size).round().astype(int)
    marked.paste("white", tuple(box.ravel().tolist()))
    corner, far = frame.reshape(2, 2)
    expected = (corner + box / size * (far - corner)).ravel()
    # Resampling blurs the mark's edges by a pixel of the coarser of the two.
    blur = 2 / min(*size, *process(marked).shape[1:])
    return bool(np.abs(_difference(process, marked) - expected).max() <= 0.01 + blur)


def _difference(process: Callable[[Image.Image], np.ndarray], image: Image.Image) -> np.ndarray:
    """Return the box in which the image's input differs from a black one's."""
    differs = (process(Image.new("RGB", image.size)) != process(image)).any(axis=0)
    box = Image.fromarray(differs).getbbox()
    return np.divide(box, np.tile(differs.shape[::-1], 2)) if box else np.array([0, 0, 1, 1])
