"""A class for each pixel of an image."""

from collections.abc import Sequence

import numpy as np

from pipeline_runtime.batching import Arrays, Batch, first
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.predictors.base import Predictor
from pipeline_runtime.predictors.results import Answer, class_name
from pipeline_runtime.preprocessing.placement import covered_box, cut_out, has_channels_last
from pipeline_runtime.signature import Signature

UNSEEN = -1
"""The class of a pixel that the preprocessing cropped away."""
_VALUES_AT_ONCE = 2**20
# ONNX Runtime's sigmoid can round to more than 1, and an int8 one can be a step off.
_ROUNDING = 0.01


class Segmenter(Predictor):
    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        name, output = next(iter(outputs.items()))
        if output.ndim not in (3, 4):
            raise PipelineError(
                "task: segmentation needs a map of scores or classes for each image, but the "
                f"model's first output has the shape {list(output.shape)}"
            )
        return {name: as_planes(output, batch)}

    def result(self, answer: Answer) -> np.ndarray:
        """Return each pixel's class, at the size of the given image or array."""
        name = answer.model.names[0]
        if not answer.image_size:
            shape = answer.samples[0].arrays[name].shape
            return class_map(answer.main, shape[1:3] if has_channels_last(shape) else shape[-2:])
        width, height = answer.image_size
        process = answer.hook or answer.processor
        left, top, right, bottom = covered_box(process, name, answer.image_size)
        classes = class_map(answer.main, (bottom - top, right - left))
        return cut_out(classes, (-left, -top, width - left, height - top), UNSEEN)

    def shown(self, result: np.ndarray, model: Signature) -> list[dict[str, str]]:
        """List the classes with their shares of the image, the largest first."""
        classes, counts = np.unique(result, return_counts=True)
        names = ["cropped away" if x == UNSEEN else class_name(x, model) for x in classes.tolist()]
        order = np.argsort(-counts, kind="stable")
        return [{"label": names[i], "pixels": f"{counts[i] / result.size:.1%}"} for i in order]


def class_axis(output: Sequence[object], images: Sequence[object]) -> int:
    """Return the axis of the classes, given the shapes of a batch's output and of its images."""
    start, end = (n if isinstance(n, int) else np.inf for n in (output[-3], output[-1]))
    return -1 if has_channels_last(images) and end < start else -3


def as_planes(output: np.ndarray, batch: Batch) -> np.ndarray:
    """Return a batch of maps as ``[images, channels, height, width]``."""
    if output.ndim == 3:
        return output[:, np.newaxis]
    images = first(batch.arrays).shape if batch.arrays else ()
    return np.moveaxis(output, class_axis(output.shape, images), 1)


def class_map(planes: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Return the best class of each pixel, once the scores are resized bilinearly to ``size``.

    Where the four nearest scores have one best class, any blend of them has it too. So scores are
    blended only along the borders between classes.
    """
    (top, bottom, down), (left, right, across) = map(_neighbours, planes.shape[1:], size)
    if planes.dtype.kind != "f" and len(planes) == 1:
        nearest = np.ix_(np.where(down < 0.5, top, bottom), np.where(across < 0.5, left, right))
        return planes[0][nearest].astype(np.int32)
    if len(planes) == 1:
        are_chances = planes.min() >= -_ROUNDING and planes.max() <= 1 + _ROUNDING
        planes = np.concatenate([np.full_like(planes, 0.5 * are_chances), planes])
    best = planes.argmax(axis=0).astype(np.int32)
    if best.shape == tuple(size):
        return best
    edged = np.pad(best, (0, 1), "edge")
    is_border = (best != edged[1:, :-1]) | (best != edged[:-1, 1:]) | (best != edged[1:, 1:])
    classes, scores = best[top][:, left], np.moveaxis(planes, 0, -1).astype(np.float32, order="C")
    border, step = np.flatnonzero(is_border[top][:, left]), _VALUES_AT_ONCE // len(planes)
    for start in range(0, len(border), step):
        y, x = np.divmod(border[start : start + step], size[1])
        upper, lower = (
            _blend(scores[row, left[x]], scores[row, right[x]], across[x])
            for row in (top[y], bottom[y])
        )
        classes[y, x] = _blend(upper, lower, down[y]).argmax(axis=1)
    return classes


def _neighbours(old: int, new: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the two old pixels around each new one's centre, and the weight of the second."""
    centres = ((np.arange(new) + 0.5) * (old / new) - 0.5).clip(0, old - 1)
    before = centres.astype(int)
    return before, np.minimum(before + 1, old - 1), (centres - before).astype(np.float32)


def _blend(one: np.ndarray, other: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return one * (1 - weights[:, np.newaxis]) + other * weights[:, np.newaxis]
