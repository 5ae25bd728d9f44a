"""What an exported detector's graph and metadata show of it."""

import ast
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import onnx_ir as ir

from pipeline.graph.roles import first_shape
from pipeline.models.images import ImageProcessor
from pipeline.models.spec import class_names
from pipeline_runtime.batching import BOXES, LOGITS
from pipeline_runtime.predictors.heads import CLASS, RT_DETR, yolo_classes
from pipeline_runtime.preprocessing.images import ImageSteps
from pipeline_runtime.preprocessing.specs import ImageSpec
from pipeline_runtime.signature import TensorSpec

_USUAL_SIDE = 640
_OTHER_TASKS = ("segment", "pose", "obb", "classify")


@dataclass(frozen=True)
class Detector:
    """Whether an ONNX file is a detector, and what is known of it if it is."""

    is_recognized: bool
    class_count: int | None
    class_names: tuple[str, ...] | None
    letterbox: ImageProcessor | None
    """The preprocessing of a YOLO file, which comes without a config for it."""
    head: str | None

    @classmethod
    def read(cls, model: ir.Model, image: TensorSpec) -> Self:
        metadata, shape = model.metadata_props, first_shape(model.graph)
        names = _literal(metadata.get("names"))
        names = dict(enumerate(names)) if isinstance(names, list) else names
        names = names if isinstance(names, dict) and {*map(str, names)} == _numbers(names) else {}
        count = len(names) or yolo_classes(image.shape, shape)
        outputs = {value.name for value in model.graph.outputs}
        # Ultralytics' other models have the same grids, with more than classes in each row.
        is_yolo = bool(count) and metadata.get("task", "detect") == "detect" and len(shape) == 3
        is_yolo = is_yolo and all(x.shape and len(x.shape) != 4 for x in model.graph.outputs[:2])
        is_yolo = is_yolo and _may_hold(count or 0, shape)
        takes_images = len(image.shape) == 4 and image.shape[1] in (1, 3, str(image.shape[1]))
        has_queries = outputs >= {LOGITS, BOXES}
        # Older releases of Ultralytics name the architecture only in the description.
        is_rt_detr = re.search("^Ultralytics rt-?detr", metadata.get("description", ""), re.I)
        head = metadata.get("head") or (RT_DETR if is_rt_detr else None)
        head = head or next((x for x in _OTHER_TASKS if x == metadata.get("task")), None)
        return cls(
            takes_images and (is_yolo or has_queries),
            count,
            class_names(names),
            _letterbox(image, metadata, head) if takes_images and not has_queries else None,
            None if has_queries else head,
        )


def _may_hold(classes: int, shape: tuple[object, ...]) -> bool:
    """Tell whether the output can hold this many classes, since metadata may outlive a head."""
    is_open = not isinstance(shape[1], int)
    return is_open or shape[2] == CLASS + 1 or not {4 + classes, 5 + classes}.isdisjoint(shape[1:])


def _numbers(names: dict[Any, Any]) -> set[str]:
    return {*map(str, range(len(names)))}


def _literal(text: str | None) -> Any:
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text or "")
    return None


def _letterbox(image: TensorSpec, metadata: dict[str, str], head: str | None) -> ImageProcessor:
    trained = _literal(metadata.get("imgsz")) or _USUAL_SIDE
    usual = (3, *(trained if isinstance(trained, list | tuple) else (trained, trained)))
    channels, height, width = (
        size if isinstance(size, int) else default
        for size, default in zip(image.shape[1:], usual, strict=True)
    )
    way = "unsmoothed" if head == RT_DETR else "letterbox"
    return ImageSteps(
        ImageSpec.model_validate({"channels": channels, "resize": way, "size": (height, width)})
    )
