"""The objects in an image, each with its class, its score and its box."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, NotRequired

import numpy as np
from PIL import Image
from typing_extensions import TypedDict

from pipeline_runtime.batching import (
    PREDICTION,
    Arrays,
    Batch,
    first,
)
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.image import labelled_images, upright
from pipeline_runtime.predictors.base import Predictor
from pipeline_runtime.predictors.heads import (
    KNOWN_HEADS,
    RT_DETR,
    SCORE,
    SHOWN,
    SHOWN_BY_YOLO,
    WAVERING,
    Queries,
    final_detections,
    rt_detr_detections,
    yolo_detections,
)
from pipeline_runtime.predictors.results import Answer
from pipeline_runtime.preprocessing.frames import PIXEL_MASK, extent, holds_whole_image
from pipeline_runtime.records import Check
from pipeline_runtime.signature import Signature

_SAME_PROPORTIONS = 0.03
KEPT_BOXES, KEPT_SIZE = "kept/boxes", "kept/input_size"
_BOX_NAME = re.compile("box|^dets$", re.IGNORECASE)
_Finite = Annotated[float, Check(allow_inf_nan=False)]


class Detection(TypedDict):
    label: str
    score: _Finite
    box: Annotated[list[_Finite], Check(min_length=4, max_length=4)]
    is_hidden: NotRequired[bool]
    """Whether its score is just under the threshold."""


class ObjectDetector(Predictor):
    def pre_process(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        name, *others = setting.model.names
        for row, image, label in labelled_images(rows, setting):
            if not isinstance(image, Image.Image):
                yield {**(row if isinstance(row, Mapping) else {}), name: image}, label
                continue
            file, image = getattr(image, "filename", ""), upright(image)
            inputs = processor(image)
            if PIXEL_MASK in others:
                inputs[PIXEL_MASK] = _mask(inputs[name], image, processor, setting.model)
            if isinstance(label, Mapping):
                _check_size(row, image, file)
                corner, far = np.split(_extent(processor, name, image.size), 2)
                boxes = corner + np.reshape(label["boxes"], (-1, 2, 2)) * (far - corner)
                label = {**label, "boxes": boxes.reshape(-1, 4)}
            yield inputs, label

    def scored_outputs(self, names: Sequence[str]) -> Sequence[str]:
        """Return the names of the scores and the boxes, or of one output that holds both."""
        boxes = [name for name in names if _BOX_NAME.search(name)][:1]
        return [*[name for name in names if name not in boxes][:1], *boxes]

    def keep(self, outputs: Arrays, batch: Batch) -> Arrays:
        if PREDICTION in outputs:
            if first(outputs).shape[2:] != (6,):
                raise PipelineError("expected six columns")
            return outputs
        name, *other = self.scored_outputs(list(outputs))
        scores, boxes = outputs[name], [outputs[x] for x in other]
        if scores.ndim != 3 or any(x.shape != (*scores.shape[:2], 4) for x in boxes):
            shapes = {name: list(x.shape) for name, x in outputs.items()}
            raise PipelineError(
                f"task: a detector needs logits and boxes for each query, or one output as YOLO "
                f"gives it, but the model gives {shapes}. Decode them in a data.post_process hook."
            )
        if boxes:
            return {name: scores, KEPT_BOXES: boxes[0]}
        return {name: scores, KEPT_SIZE: np.tile(first(batch.arrays).shape[-2:], (len(scores), 1))}

    def result(self, answer: Answer) -> list[Detection]:
        """Return the detections, with boxes in the pixels of the given image or array."""
        kept, name = answer.outputs[0], answer.model.names[0]
        found, frame = detections_in(kept, 0, answer.model), np.array([0, 0, 1, 1])
        size = answer.samples[0].arrays[name].shape[:-3:-1]
        if answer.image_size:
            size, hook = answer.image_size, answer.hook
            frame = (
                _hooks_extent(hook, name, size) if hook else _extent(answer.processor, name, size)
            )
        corner, far = np.split(frame, 2)
        shares = (found[:, :4].reshape(-1, 2, 2) - corner) / (far - corner)
        found[:, :4] = (shares.clip(0, 1) * size).reshape(-1, 4)
        return [*filter(is_shown, named(found, answer.model.class_names, threshold_of(kept)))]


def named(found: np.ndarray, names: Sequence[str] | None, threshold: float) -> list[Detection]:
    """Return the detections over the threshold, and as hidden ones those just under it."""
    known, detections = dict(enumerate(names or ())), []
    for row in found[found[:, SCORE] > threshold - WAVERING]:
        *box, score, number = row.round(5).tolist()
        detection = Detection(label=known.get(int(number), f"{number:.0f}"), score=score, box=box)
        detections.append(detection if row[SCORE] > threshold else detection | {"is_hidden": True})
    return detections


def is_shown(detection: Detection) -> bool:
    return not detection.get("is_hidden")


def detections_in(kept: Arrays, index: int, model: Signature) -> np.ndarray:
    output = first(kept)[index]
    if KEPT_BOXES in kept:
        return Queries.guessed(output, model.class_count).detections(
            output, kept[KEPT_BOXES][index]
        )
    if KEPT_SIZE in kept:
        require_known_head(model)
        if model.head == RT_DETR:
            return rt_detr_detections(output, model.class_count)
        return yolo_detections(output, kept[KEPT_SIZE][index], model.class_count)
    return final_detections(output)


def threshold_of(kept: Arrays) -> float:
    return SHOWN if KEPT_BOXES in kept else SHOWN_BY_YOLO


def require_known_head(model: Signature) -> None:
    if model.head not in (None, *KNOWN_HEADS):
        raise PipelineError(
            f"task: the model's metadata names the head {model.head!r}, whose boxes cannot be read "
            "here. Decode them in a data.post_process hook."
        )


@lru_cache(maxsize=1024)
def _extent(processor: Any, name: str, size: tuple[int, int]) -> np.ndarray:
    return extent(lambda image: processor(image)[name], size)


@lru_cache(maxsize=1024)
def _hooks_extent(hook: Any, name: str, size: tuple[int, int]) -> np.ndarray:
    """Find where a hook places an image of this size in the input, by giving it blank ones."""
    frame = _extent(hook, name, size)
    if not holds_whole_image(lambda image: hook(image)[name], size, frame):
        raise PipelineError(
            "the pre-process hook crops or turns images, so boxes cannot be placed in them. Pass "
            "the model's input as an array, to get them in its pixels"
        )
    return frame


def _mask(pixels: np.ndarray, image: Image.Image, processor: Any, model: Signature) -> np.ndarray:
    """Return a mask of ones on the image and zeros on its padding. Optimum's is 64 by 64."""
    axes = zip(model.inputs[model.names.index(PIXEL_MASK)].shape[1:], pixels.shape[1:], strict=True)
    mask = np.zeros([fixed if isinstance(fixed, int) else own for fixed, own in axes], int)
    frame = _extent(processor, model.names[0], image.size) * np.tile(mask.shape[::-1], 2)
    left, top, right, bottom = frame.round().astype(int)
    mask[top:bottom, left:right] = 1
    return mask


def _check_size(row: Any, image: Image.Image, file: str) -> None:
    """Refuse an image whose proportions differ from those that it was annotated at.

    Boxes still fit an image that was scaled, but not one that was rotated or cropped.
    """
    if isinstance(row, Mapping) and row.get("width") and row.get("height"):
        width, height = row["width"], row["height"]
        if abs(width / height * image.height / image.width - 1) > _SAME_PROPORTIONS:
            raise PipelineError(
                f"data: the image {file} is {image.width} × {image.height} when upright, but was "
                f"annotated at {width:g} × {height:g}"
            )
