"""Calling a post-process hook, and checking what it returns against what the task takes."""

from collections.abc import Mapping

import numpy as np

from pipeline.hooks.hook import Hook
from pipeline.tasks.base import ANY_RANK, Task
from pipeline_runtime.batching import PREDICTION, Arrays, Batch, first
from pipeline_runtime.errors import PipelineError


def post_processed(hook: Hook, outputs: Arrays, batch: Batch, task: Task) -> Arrays:
    """Apply a post-process hook, and check its result. A classifier keeps its scores too."""
    size = len(batch.labels)
    # The hook may work in place.
    copies = {key: array.copy() for key, array in outputs.items()}
    result = hook(copies if len(copies) > 1 else first(copies))
    each, rank = task.hook_result or ("a class index or a row of scores", None)
    expected = f"{each}, for each of the {size} samples"
    named = result if rank and isinstance(result, Mapping) else {PREDICTION: result}
    with hook.locating_errors():
        arrays = {key: np.asarray(value) for key, value in named.items()}
    main = first(arrays) if arrays else np.empty(0)
    if main.dtype.kind not in "biuf" or main.shape[:1] != (size,) or not main.size:
        raise hook.returned(result, expected)
    if np.isnan(main).all() and np.isfinite(first(outputs)).all():
        raise hook.fault(f"expected {expected}, but got NaN from finite outputs")
    if rank is None:
        if not _is_prediction(main, first(outputs), task):
            raise hook.returned(main, expected)
        is_index = main.size == size and not task.predicts_score
        return {
            **task.keep(outputs, batch),
            PREDICTION: main.astype(np.int64) if is_index else main,
        }
    try:
        kept = task.keep(arrays, batch)
    except (PipelineError, ValueError, IndexError) as error:
        raise hook.returned(result, expected) from error
    if rank not in (first(kept).ndim, ANY_RANK):
        raise hook.returned(result, expected)
    return kept


def _is_prediction(result: np.ndarray, scores: np.ndarray, task: Task) -> bool:
    if result.size == len(result):
        return result.ndim <= 2 and (task.predicts_score or not (result % 1).any())
    # The best few classes, as topk gives them, would be read as the scores of classes 0, 1, ...
    is_ranking = result.dtype.kind == "i" and scores.dtype.kind == "f" and result.max() > 1
    return result.ndim == 2 and not (is_ranking and result.shape[1] < scores.shape[-1])
