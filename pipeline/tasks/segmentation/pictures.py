"""The small forms of a mask that a report keeps and shows."""

import base64
import io
import zlib

import numpy as np
from PIL import Image

_GRID = 32
_COLOUR = (255, 0, 200)


def as_grid(classes: np.ndarray) -> str:
    """Return the classes at evenly spaced pixels, packed as text."""
    rows, columns = (((np.arange(_GRID) + 0.5) * n / _GRID).astype(int) for n in classes.shape)
    grid = classes[np.ix_(rows, columns)].astype("<i2")
    return base64.b64encode(zlib.compress(grid.tobytes(), 9)).decode()


def from_grid(text: str) -> np.ndarray:
    content = zlib.decompressobj().decompress(base64.b64decode(text), 2 * _GRID**2)
    return np.frombuffer(content, "<i2").reshape(_GRID, _GRID)


def checked_grid(text: str) -> str:
    try:
        from_grid(text)
    except zlib.error as error:
        raise ValueError("it is no packed grid of classes") from error
    return text


def overlay(is_changed: np.ndarray, side: int) -> str:
    """Return a PNG in base64 that is clear but for the changed pixels. Shrinking loses none."""
    factor = -(-max(is_changed.shape) // side)
    shares = Image.fromarray(is_changed.astype(np.float32)).reduce(factor)
    picture = Image.fromarray((np.asarray(shares) > 0).astype(np.uint8))
    picture.putpalette([0, 0, 0, *_COLOUR])
    picture.save(file := io.BytesIO(), "PNG", transparency=0, bits=1)
    return base64.b64encode(file.getvalue()).decode()
