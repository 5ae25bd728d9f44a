"""The objects in an image, scored as COCO scores them.

A label is ``{"boxes": corners as shares of the model's input, "classes": ..., "crowds": ...}``.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, FiniteFloat

from pipeline.hooks.registry import Registry
from pipeline.modalities.frames import Frames
from pipeline.tasks.base import Task, data_options
from pipeline.tasks.detection.average_precision import AveragePrecision, checked_row, evidence
from pipeline.tasks.detection.labels import OBJECTS
from pipeline.tasks.matching import Matched, match
from pipeline.tasks.metrics import Metric
from pipeline.tasks.scores import Case, Scores, Statistic, objects
from pipeline_runtime.batching import BOXES, LOGITS, Batch
from pipeline_runtime.batching import PREDICTION as PREDICTION
from pipeline_runtime.batching import Arrays as Arrays
from pipeline_runtime.batching import first as first
from pipeline_runtime.errors import PipelineError as PipelineError
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.image import labelled_images as labelled_images
from pipeline_runtime.predictors.detection import (
    KEPT_BOXES,
    KEPT_SIZE,
    Detection,
    ObjectDetector,
    detections_in,
    named,
    require_known_head,
    threshold_of,
)
from pipeline_runtime.predictors.detection import is_shown as is_shown
from pipeline_runtime.predictors.heads import KNOWN_HEADS as KNOWN_HEADS
from pipeline_runtime.predictors.heads import RT_DETR as RT_DETR
from pipeline_runtime.predictors.heads import SCORED, WAVERING
from pipeline_runtime.predictors.heads import SHOWN as SHOWN
from pipeline_runtime.predictors.heads import SHOWN_BY_YOLO as SHOWN_BY_YOLO
from pipeline_runtime.predictors.heads import Queries as Queries
from pipeline_runtime.predictors.heads import final_detections as final_detections
from pipeline_runtime.predictors.heads import rt_detr_detections as rt_detr_detections
from pipeline_runtime.predictors.heads import yolo_detections as yolo_detections
from pipeline_runtime.predictors.results import Answer as Answer
from pipeline_runtime.preprocessing.frames import PIXEL_MASK as PIXEL_MASK
from pipeline_runtime.preprocessing.frames import extent as extent
from pipeline_runtime.preprocessing.frames import holds_whole_image as holds_whole_image
from pipeline_runtime.signature import OutputKind, Signature

_FEWEST_OBJECTS = 50


@Registry.register_task("object-detection")
class ObjectDetection(ObjectDetector, Task):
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
    kept_beside = (KEPT_BOXES, KEPT_SIZE)
    predicts_class = False
    image_data = "a folder of images with COCO annotations, or of images alone"
    stored_types = (
        list[Detection],
        list[int],
        Annotated[list[FiniteFloat], AfterValidator(checked_row)],
    )

    def fits_output(self, kind: OutputKind) -> bool:
        return kind == "detections"

    def outputs(self, result: Any) -> dict[str, Any]:
        return {name: result[name] for name in (LOGITS, BOXES)}

    def source(self, found: Any, ignored: set[Path]) -> Any:
        from pipeline.data.sources.coco import with_annotations

        return with_annotations(found, ignored)

    def pre_process(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        if not data_options(setting).post_process:
            require_known_head(setting.model)
        return super().pre_process(rows, processor, setting)

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        cases: list[Case] = []
        labelled = []
        for batch in batches:
            for index, given in enumerate(batch.labels):
                rows = detections_in(batch.arrays, index, model)
                label = given if isinstance(given, dict) else None
                said = named(rows, model.class_names, threshold_of(batch.arrays))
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

    def matched(self, before: Sequence[Any], after: Sequence[Any]) -> list[Matched]:
        return [*map(match, before, after)]

    def agreement(self, before: Sequence[Any], after: Sequence[Any]) -> np.ndarray:
        return np.array([image.counts for image in self.matched(before, after)])

    def as_first_stored(self, prediction: Any) -> Any:
        """Keep the detections over 0.5, and hide those whose partner may lie under that."""
        kept = (x for x in prediction or () if x["score"] > SHOWN)
        hidden = {"is_hidden": True}
        return prediction and [x if x["score"] > SHOWN + WAVERING else x | hidden for x in kept]

    def show(self, value: Any, class_names: Mapping[int, str]) -> str:
        if value and isinstance(value[0], int):
            return f"{len(value)} object{'s' * (len(value) > 1)}"
        return ", ".join(f"{x['label']} {x['score']:.2f}" for x in value) or "nothing"
