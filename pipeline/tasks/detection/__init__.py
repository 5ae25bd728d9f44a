"""The objects in an image, scored as COCO scores them.

A label is ``{"boxes": corners as shares of the model's input, "classes": ..., "crowds": ...}``.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image, ImageOps
from pydantic import AfterValidator, FiniteFloat

from pipeline.core.batching import BOXES, LOGITS, Arrays
from pipeline.core.errors import PipelineError
from pipeline.core.signature import OutputKind, Signature
from pipeline.data.store import Batch
from pipeline.hooks.registry import Registry
from pipeline.modalities.frames import PIXEL_MASK, Frames, extent, holds_whole_image
from pipeline.tasks.base import Setting, Task
from pipeline.tasks.detection.average_precision import AveragePrecision, checked_row, evidence
from pipeline.tasks.detection.heads import (
    KNOWN_HEADS,
    RT_DETR,
    SCORED,
    SHOWN,
    SHOWN_BY_YOLO,
    Queries,
    final_detections,
    rt_detr_detections,
    yolo_detections,
)
from pipeline.tasks.detection.labels import OBJECTS
from pipeline.tasks.detection.matching import Detection, is_shown, match, named
from pipeline.tasks.image_classification import labelled_images
from pipeline.tasks.metrics import Metric
from pipeline.tasks.results import Answer
from pipeline.tasks.scores import PREDICTION, Case, Scores, Statistic, first, objects

_KEPT_BOXES, _KEPT_SIZE = "kept/boxes", "kept/input_size"
_BOX_NAME = re.compile("box|^dets$", re.IGNORECASE)
_FEWEST_OBJECTS = 50
_SAME_PROPORTIONS = 0.03


@Registry.register_task("object-detection")
class ObjectDetection(Task):
    modality = Frames()
    metrics = (
        Metric(name="map", title="mAP", is_percentage=True, style=".2f"),
        Metric(name="map50", title="mAP at IoU 0.5", is_percentage=True, style=".2f"),
    )
    role = "values"
    label_rule = OBJECTS
    hub_task = "object-detection"
    has_named_classes = True
    hook_result = "rows of x0, y0, x1, y1 as shares of the input, a score and a class", 3
    kept_beside = (_KEPT_BOXES, _KEPT_SIZE)
    predicts_class = False
    predicts_boxes = True
    stored_types = (
        list[Detection],
        list[int],
        Annotated[list[FiniteFloat], AfterValidator(checked_row)],
    )

    def fits_output(self, kind: OutputKind) -> bool:
        return kind == "detections"

    def outputs(self, result: Any) -> dict[str, Any]:
        return {name: result[name] for name in (LOGITS, BOXES)}

    def scored_outputs(self, names: Sequence[str]) -> Sequence[str]:
        """The scores and the boxes, or one output that holds both."""
        boxes = [name for name in names if _BOX_NAME.search(name)][:1]
        return [*[name for name in names if name not in boxes][:1], *boxes]

    def source(self, found: Any, ignored: set[Path]) -> Any:
        from pipeline.data.sources.coco import with_annotations

        return with_annotations(found, ignored)

    def pre_process(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        name, *others = setting.model.names
        if not setting.options.post_process:
            _require_known_head(setting.model)
        for row, image, label in labelled_images(rows, setting):
            if not isinstance(image, Image.Image):
                yield {**(row if isinstance(row, Mapping) else {}), name: image}, label
                continue
            file, image = getattr(image, "filename", ""), ImageOps.exif_transpose(image)
            inputs = processor(image)
            if PIXEL_MASK in others:
                inputs[PIXEL_MASK] = _mask(inputs[name], image, processor, setting.model)
            if isinstance(label, Mapping):
                _check_size(row, image, file)
                corner, far = np.split(_extent(processor, name, image.size), 2)
                boxes = corner + np.reshape(label["boxes"], (-1, 2, 2)) * (far - corner)
                label = {**label, "boxes": boxes.reshape(-1, 4)}
            yield inputs, label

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
                f"task: {self.name} reads logits and boxes for each query, or one output as YOLO "
                f"gives it, but the model gives {shapes}. Decode them in a data.post_process hook."
            )
        if boxes:
            return {name: scores, _KEPT_BOXES: boxes[0]}
        return {name: scores, _KEPT_SIZE: np.tile(first(batch.arrays).shape[-2:], (len(scores), 1))}

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        cases: list[Case] = []
        labelled = []
        for batch in batches:
            for index, given in enumerate(batch.labels):
                rows = _detections(batch.arrays, index, model)
                label = given if isinstance(given, dict) else None
                said = named(rows, model.class_names, _threshold(batch.arrays))
                cases.append(Case((len(cases),), said, label and label["classes"]))
                labelled += [(rows[:SCORED], label)] if label else []
        if not (count := sum(len(label["classes"]) for _, label in labelled)):
            return Scores(cases=cases, doubt="no image has an object" if labelled else None)
        found, labels = zip(*labelled, strict=True)
        table = evidence(found, labels)
        statistics = {"map": self.main_statistic(table), "map50": AveragePrecision(table, 1)}
        few = f"the images have only {count} objects, of the {_FEWEST_OBJECTS} it takes"
        doubt = few if count < _FEWEST_OBJECTS else None
        return Scores(None, statistics, (objects(found), objects(labels)), cases, doubt=doubt)

    def main_statistic(self, table: np.ndarray) -> Statistic:
        return AveragePrecision(table)

    def agreement(self, before: Sequence[Any], after: Sequence[Any]) -> np.ndarray:
        return np.array([image.counts for image in map(match, before, after)])

    def result(self, answer: Answer) -> list[Detection]:
        """An array has no image, so its boxes are in its own pixels."""
        kept, name = answer.outputs[0], answer.model.names[0]
        found, frame = _detections(kept, 0, answer.model), np.array([0, 0, 1, 1])
        size = answer.samples[0].arrays[name].shape[:-3:-1]
        if image := next((x for x in answer.row.values() if isinstance(x, Image.Image)), None):
            size = ImageOps.exif_transpose(image).size
            hook = answer.hook
            frame = (
                _hooks_extent(hook, name, size) if hook else _extent(answer.processor, name, size)
            )
        corner, far = np.split(frame, 2)
        shares = (found[:, :4].reshape(-1, 2, 2) - corner) / (far - corner)
        found[:, :4] = (shares.clip(0, 1) * size).reshape(-1, 4)
        return [*filter(is_shown, named(found, answer.model.class_names, _threshold(kept)))]

    def show(self, value: Any, class_names: Mapping[int, str]) -> str:
        if value and isinstance(value[0], int):
            return f"{len(value)} object{'s' * (len(value) > 1)}"
        return ", ".join(f"{x['label']} {x['score']:.2f}" for x in value) or "nothing"


def _detections(kept: Arrays, index: int, model: Signature) -> np.ndarray:
    output = first(kept)[index]
    if _KEPT_BOXES in kept:
        return Queries.guessed(output, model.class_count).detections(
            output, kept[_KEPT_BOXES][index]
        )
    if _KEPT_SIZE in kept:
        _require_known_head(model)
        if model.head == RT_DETR:
            return rt_detr_detections(output, model.class_count)
        return yolo_detections(output, kept[_KEPT_SIZE][index], model.class_count)
    return final_detections(output)


def _threshold(kept: Arrays) -> float:
    return SHOWN if _KEPT_BOXES in kept else SHOWN_BY_YOLO


def _require_known_head(model: Signature) -> None:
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
    """Find where a hook puts an image of this size, by giving it plain ones."""
    frame = _extent(hook, name, size)
    if not holds_whole_image(lambda image: hook(image)[name], size, frame):
        raise PipelineError(
            "the pre-process hook crops or turns images, so boxes cannot be placed in them. Pass "
            "the model's input as an array, to get them in its pixels"
        )
    return frame


def _mask(pixels: np.ndarray, image: Image.Image, processor: Any, model: Signature) -> np.ndarray:
    """Ones on the image, and zeros on its padding. Optimum's exports take it at 64 by 64."""
    axes = zip(model.inputs[model.names.index(PIXEL_MASK)].shape[1:], pixels.shape[1:], strict=True)
    mask = np.zeros([fixed if isinstance(fixed, int) else own for fixed, own in axes], int)
    frame = _extent(processor, model.names[0], image.size) * np.tile(mask.shape[::-1], 2)
    left, top, right, bottom = frame.round().astype(int)
    mask[top:bottom, left:right] = 1
    return mask


def _check_size(row: Any, image: Image.Image, file: str) -> None:
    """Boxes still fit an image that was scaled, but not one that was turned or cropped."""
    if isinstance(row, Mapping) and row.get("width") and row.get("height"):
        width, height = row["width"], row["height"]
        if abs(width / height * image.height / image.width - 1) > _SAME_PROPORTIONS:
            raise PipelineError(
                f"data: the image {file} is {image.width} × {image.height} when upright, but was "
                f"annotated at {width:g} × {height:g}"
            )
