"""The built-in sample: unlabelled crops of the photos that ship inside scikit-image."""

from pathlib import Path

import datasets
import numpy as np
from PIL import Image, ImageOps

from pipeline.data.sources.splits import DatasetSplit, Split

# All are CC0, in the public domain or free of known restrictions; skimage.data credits each.
# No photo is in both splits, so evaluation never sees pixels that calibration saw.
_PHOTOS = {
    "calibration": ("astronaut", "coffee", "rocket", "camera", "brick", "retina", "grass"),
    "evaluation": ("chelsea", "hubble_deep_field", "immunohistochemistry", "coins", "clock"),
}
_CROPS = {"calibration": 128, "evaluation": 256}
_SIDE = 256


def sample_splits(scratch: Path) -> dict[str, Split]:
    return {name: _crops(name, scratch) for name in _PHOTOS}


def _crops(split: str, scratch: Path) -> Split:
    from skimage import data

    photos = [Image.fromarray(getattr(data, name)()).convert("RGB") for name in _PHOTOS[split]]
    random = np.random.default_rng(0)
    paths = []
    for index in range(_CROPS[split]):
        photo = photos[index % len(photos)]
        side = min(photo.size) * random.uniform(0.4, 1.0)
        left, top = (random.uniform(0, extent - side) for extent in photo.size)
        crop = photo.resize((_SIDE, _SIDE), box=(left, top, left + side, top + side))
        paths.append(str(scratch / f"{split}-{index}.bmp"))
        (ImageOps.mirror(crop) if random.random() < 0.5 else crop).save(paths[-1])
    features = datasets.Features({"image": datasets.Image()})
    return DatasetSplit(datasets.Dataset.from_dict({"image": paths}, features))
