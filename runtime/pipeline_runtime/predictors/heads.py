"""Turning a detector's outputs into rows of ``x0, y0, x1, y1, score, class``, best first.

Corners are shares of the width and height of the model's input.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline_runtime.errors import PipelineError
from pipeline_runtime.predictors.chances import sigmoid, softmax

SCORE, CLASS = 4, 5
SHOWN, SHOWN_BY_YOLO = 0.5, 0.25
"""The scores over which ``predict`` returns a detection: transformers' own, and Ultralytics'."""
SURE = 0.7
WAVERING = 0.1
"""How far a score may move across such a threshold without counting as a change."""
SCORED = 100
"""How many of an image's detections COCO's metric reads."""
KNOWN_HEADS = ("Detect", "v10Detect", "WorldDetect", "YOLOEDetect", RT_DETR := "RTDETRDecoder")
"""The classes of Ultralytics' heads whose outputs are read here."""
_MOST_BY_YOLO = 300
# These are the thresholds that Ultralytics uses for validation.
_LEAST_SCORE, _SAME_OBJECT = 0.001, 0.7
_STRIDES, _V5_ANCHORS = (8, 16, 32), 3


@dataclass(frozen=True)
class Queries:
    """Logits and a box for each query, as DETR and its descendants give them."""

    has_background: bool
    """Whether the scores are a softmax whose last class is no object, and not sigmoids."""
    are_corners: bool = False

    @classmethod
    def guessed(cls, logits: np.ndarray, class_count: int | None = None) -> "Queries":
        """Guess whether the last class is the background, which most queries would then pick."""
        last = logits.shape[-1] - 1
        is_usual = last > 0 and bool(np.mean(logits.argmax(axis=-1) == last) > 0.2)
        return cls(last == class_count if class_count else is_usual)

    def chances(self, logits: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return softmax(logits)[:, :-1] if self.has_background else sigmoid(logits)

    def detections(self, logits: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        boxes, chances = boxes if self.are_corners else _corners(boxes), self.chances(logits)
        if self.has_background:
            return _best(np.c_[boxes, chances.max(axis=1), chances.argmax(axis=1)])
        count = max(SCORED, np.count_nonzero(chances > SHOWN - WAVERING))
        order = np.argsort(-chances, axis=None, kind="stable")[:count]
        queries, classes = np.divmod(order, chances.shape[1])
        return _best(np.c_[boxes[queries], chances[queries, classes], classes])


def yolo_detections(output: np.ndarray, size: np.ndarray, class_count: int | None) -> np.ndarray:
    """Read one image's output, which is in the pixels of an input of this height and width."""
    is_final = _is_final(output, class_count)
    rows = output if is_final else _best_classes(output, class_count)
    if 0 < np.abs(rows[:, :4]).max(initial=0) < 2:
        raise PipelineError(
            "task: the model's boxes are all under 2, so they are not in pixels as YOLO's are. "
            "Decode them in a data.post_process hook."
        )
    if is_final:
        found = final_detections(rows)
    else:
        found = _suppressed(_best(_with_corners(rows[rows[:, SCORE] > _LEAST_SCORE])))
    found[:, :4] /= np.tile(size[::-1], 2)
    return found


def rt_detr_detections(output: np.ndarray, class_count: int | None) -> np.ndarray:
    """Read one image's output of Ultralytics' RT-DETR, whose boxes are centres and sizes."""
    rows = output if _is_final(output, class_count) else _best_classes(output, class_count)
    return final_detections(_with_corners(rows))


def _best_classes(output: np.ndarray, class_count: int | None) -> np.ndarray:
    """Return a row for each anchor, with its box, its best score and the class of that."""
    if class_count and not {4 + class_count, 5 + class_count} & set(output.shape):
        raise PipelineError(
            f"task: an output of shape {list(output.shape)} for each image does not hold boxes "
            f"and the scores of {class_count} classes. Decode it in a data.post_process hook."
        )
    columns_first = _has_columns_first(output.shape, class_count)
    rows = output.T if columns_first else output
    has_objectness = rows.shape[1] == 5 + class_count if class_count else not columns_first
    chances = rows[:, 5:] * rows[:, 4:5] if has_objectness else rows[:, 4:]
    return np.c_[rows[:, :4], chances.max(axis=1), chances.argmax(axis=1)]


def _with_corners(rows: np.ndarray) -> np.ndarray:
    return np.c_[_corners(rows[:, :4]), rows[:, 4:]]


def final_detections(rows: np.ndarray) -> np.ndarray:
    """Return the best of the detections that a model or a hook chose. Zero rows are padding."""
    return _best(rows[rows[:, SCORE] > 0])


def _is_final(output: np.ndarray, class_count: int | None) -> bool:
    """Tell whether the output holds final detections, whose sixth column is a class.

    Unlike a probability, a class is a whole number. With one class, a 1 there is a probability.
    """
    if output.shape[1] != CLASS + 1:
        return False
    classes = output[np.isfinite(output[:, CLASS]), CLASS]
    return class_count not in (1, 2) or bool(np.isin(classes, range(-1, class_count)).all())


def _has_columns_first(shape: Sequence[int], class_count: int | None) -> bool:
    widths = (4 + class_count, 5 + class_count) if class_count else ()
    return shape[0] in widths or (shape[1] not in widths and shape[0] < shape[1])


def yolo_classes(image: Sequence[object], output: Sequence[object]) -> int | None:
    """Return the class count, if the output has a row for each cell or anchor of YOLO's grids."""
    sizes = [size for size in (*image[2:], *output[1:]) if isinstance(size, int)]
    if (len(image), len(output), len(sizes)) != (4, 3, 4):
        return None
    height, width, first, second = sizes
    cells = sum((height // stride) * (width // stride) for stride in _STRIDES)
    count = first - 4 if second == cells else second - 5 if first == _V5_ANCHORS * cells else 0
    return count if count > 0 else None


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union of each pair of boxes. Equal boxes have 1."""
    a, b = first[:, np.newaxis, :4], second[np.newaxis, :, :4]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(0).prod(axis=-1)
    union = sum((x[..., 2:] - x[..., :2]).prod(axis=-1) for x in (a, b)) - shared
    return np.where((a == b).all(axis=-1), 1, shared / union.clip(1e-30))


def _suppressed(found: np.ndarray) -> np.ndarray:
    """Apply greedy non-maximum suppression within each class. torchvision's would load torch."""
    is_open, kept = np.ones(len(found), bool), list[int]()
    while is_open.any() and len(kept) < _MOST_BY_YOLO:
        if len(kept) >= SCORED and found[kept[-1], SCORE] <= SHOWN_BY_YOLO - WAVERING:
            break
        kept.append(best := int(is_open.argmax()))
        rivals = np.flatnonzero(is_open & (found[:, CLASS] == found[best, CLASS]))
        is_open[rivals] = overlaps(found[[best]], found[rivals])[0] <= _SAME_OBJECT
    return found[kept]


def _corners(boxes: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def _best(found: np.ndarray) -> np.ndarray:
    # A float32 score, as reports store it, so that a stored run has the same ties.
    with np.errstate(over="ignore"):
        found = found.astype(np.float32).astype(np.float64)
    found = found[np.isfinite(found).all(axis=1)]
    return found[np.argsort(-found[:, SCORE], kind="stable")]
