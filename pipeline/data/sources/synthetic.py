"""Stands in for data that a recipe lacks, with random inputs or crops of built-in photos."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from PIL import Image, ImageOps

from pipeline.core.synthetic import LARGEST_BAG, synthetic_ids
from pipeline.data.sources.splits import DatasetSplit, Split
from pipeline_runtime.batching import jagged_pairs
from pipeline_runtime.errors import PipelineError, suggestion
from pipeline_runtime.signature import Signature, TensorSpec

_ROWS = 32
_OPEN_LENGTH = 64
# All are CC0, in the public domain or free of known restrictions; skimage.data credits each.
# No photo is in both splits, so evaluation never sees pixels that calibration saw.
_PHOTOS = {
    "calibration": ("astronaut", "coffee", "rocket", "camera", "brick", "retina", "grass"),
    "evaluation": ("chelsea", "hubble_deep_field", "immunohistochemistry", "coins", "clock"),
}
_CROPS = {"calibration": 128, "evaluation": 256}
_SIDE = 256


class SyntheticRows(Sequence[dict[str, np.ndarray]]):
    def __init__(self, model: Signature, shapes: Mapping[str, tuple[int, ...]], seed: int) -> None:
        for name in shapes.keys() - set(model.names):
            advice = suggestion(name, model.names)
            raise PipelineError(f"data.made_up: the model has no input {name!r}. {advice}")
        self._model, self._shapes, self._seed = model, shapes, seed

    def __len__(self) -> int:
        return _ROWS

    def __getitem__(self, index: Any) -> Any:
        random = np.random.default_rng([self._seed, range(_ROWS)[index]])
        row = {spec.name: self._array(spec, random) for spec in self._model.dense_inputs}
        specs = {spec.name: spec for spec in self._model.inputs}
        for values, lengths in jagged_pairs(specs).items():
            sizes = random.integers(1, LARGEST_BAG + 1, int(specs[lengths].shape[0]))
            row |= {lengths: sizes, values: synthetic_ids(specs[values], sizes, random)}
        return row

    def _array(self, spec: TensorSpec, random: np.random.Generator) -> np.ndarray:
        if spec.default is not None:
            return np.array(spec.default)
        axes = (size for axis, size in enumerate(spec.shape) if axis != spec.batch_axis)
        usual = [
            size if isinstance(size, int) else spec.usual_length or _OPEN_LENGTH for size in axes
        ]
        shape = self._shapes.get(spec.name, usual)
        if spec.dtype == "object":
            return random.integers(0, 1000, shape).astype(str)
        if len(spec.shape) < 2 and spec is not self._model.inputs[0]:
            # Such as a speed or a length, which may not be 0.
            return np.ones(shape)
        if "mask" in spec.name:
            return np.ones(shape)
        if np.dtype(spec.dtype).kind == "f":
            return random.standard_normal(shape)
        # 0 and 1 are valid in any table of ids but one of token types, which may have one row.
        limit = spec.id_limits[0] if spec.id_limits else 1 if "type" in spec.name else 2
        return random.integers(0, limit, shape)


def sample_splits(scratch: Path) -> dict[str, Split]:
    """Return unlabelled crops of the photos that ship inside scikit-image."""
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
