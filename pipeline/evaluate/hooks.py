"""Calling a metric hook, and checking what it returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.hooks.hook import Hook
from pipeline.tasks.scores import Statistic
from pipeline_runtime.errors import PipelineError, noting


def require_called(metrics: Sequence[Hook], reason: str) -> None:
    """Refuse metric hooks that cannot be called, since the verdict would ignore them."""
    for hook in metrics:
        raise PipelineError(
            f"metrics: {hook} would never be called, because {reason}. Give it labelled data, "
            "set task to 'custom' for labels that only it reads, or remove it from metrics."
        )


def custom_statistic(
    hook: Hook,
    predictions: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray | None,
    is_reference: bool,
) -> Statistic:
    """Wrap a metric hook as a statistic."""
    everything = np.arange(len(labels))

    def measure(chosen: np.ndarray) -> float:
        is_whole = np.array_equal(chosen, everything)
        offered = {} if scores is None else {"scores": scores[chosen]}
        pair = predictions[chosen], labels[chosen]
        return metric_value(hook, *pair, offered, len(labels), is_whole, is_reference)

    return Statistic(measure, everything, "stepped" if scores is None else "smooth")


def metric_value(
    hook: Hook,
    predictions: np.ndarray,
    labels: np.ndarray,
    offered: dict[str, Any],
    total: int,
    is_whole: bool,
    is_reference: bool,
) -> float:
    """Call a metric hook on all of ``total`` samples, or on a resample of them.

    It may give NaN on a resample or for a model that has collapsed, as a correlation does.
    """
    with noting(lambda: f"on {'' if is_whole else 'a resample of '}the {total} samples"):
        result = hook(predictions, labels, **offered)
        value = _number(result)
        if np.isinf(value) or (np.isnan(value) and is_whole and is_reference and hook.place):
            raise hook.returned(result, "one finite number")
    return value


def _number(result: Any) -> float:
    try:
        return float(result)
    except (TypeError, ValueError, RuntimeError):
        return np.inf
