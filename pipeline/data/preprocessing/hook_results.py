"""Checking the samples and batches that hooks give."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.faults import user_code
from pipeline.hooks.hook import Hook
from pipeline_runtime.batching import Arrays, Batch, batch_size, sample_at
from pipeline_runtime.errors import PipelineError, kind_of, noting
from pipeline_runtime.modalities.base import as_inputs
from pipeline_runtime.signature import Signature


def checked_batches(
    hook: Hook, result: Any, model: Signature, rule: LabelRule | None
) -> Iterator[Batch]:
    number = 0
    with noting(lambda: f"batch {number}"):
        for batch in checked_samples(hook, result, model, rule, batched=True):
            yield batch
            number += 1


def one_by_one(batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        for index, label in enumerate(batch.labels):
            yield Batch(sample_at(batch.arrays, index), [label])


def checked_samples(
    hook: Hook, result: Any, model: Signature, rule: LabelRule | None, batched: bool = False
) -> Iterator[Batch]:
    """Check a hook's ``(inputs, label)`` items, and yield each as a batch.

    Without a rule, labels are ignored.
    """
    batch = None
    for item in hook.items(result):
        with user_code(hook.title, hook.function):
            try:
                batch = _batch(item, model, rule, batched)
            except PipelineError as error:
                raise hook.fault(str(error)) from error
        yield batch
    if batch is None:
        raise hook.fault("expected (inputs dict, label) pairs, but got no samples")


def _batch(item: Any, model: Signature, rule: LabelRule | None, batched: bool) -> Batch:
    if isinstance(item, Mapping):
        item = (item, item.get("label"))
    elif rule is None and hasattr(item, "shape"):
        item = (item, None)
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise PipelineError(f"expected (inputs dict, label), but got {kind_of(item)}")
    inputs, label = item
    arrays = as_inputs(inputs, model, batched)
    if label is None or rule is None:
        return Batch(arrays, [None] * batch_size(arrays))
    return Batch(arrays, _labels(label, arrays, model, rule, batched))


def _labels(given: Any, arrays: Arrays, model: Signature, rule: LabelRule, batched: bool) -> Any:
    if rule.fits is None:
        labels = np.asarray(given).reshape(-1).tolist()
    elif dense := rule.dense:
        each = given if batched and np.iterable(given) else [given]
        labels = [_plain(dense.as_array(label, model)) for label in each]
    else:
        plain = _as_json(given)
        labels = plain if batched and isinstance(plain, list) else [plain]
    if len(labels) != (size := batch_size(arrays)):
        is_dense = rule.is_class and len(labels) > size
        advice = ". For masks, set task to 'semantic-segmentation'; for other labels, to 'custom'"
        raise PipelineError(
            f"expected a label for each of {size} samples, but got {len(labels)}{advice * is_dense}"
        )
    labels = [None if _is_missing(label, rule) else label for label in labels]
    for index, label in enumerate(labels):
        if label is not None and not (
            rule.fits(label, sample_at(arrays, index), model) if rule.fits else _is_class(label)
        ):
            raise PipelineError(
                f"expected None or {rule.expected} as the label, but got {label!r:.80}"
            )
    return labels if rule.fits else [None if label is None else int(label) for label in labels]


def _is_missing(label: Any, rule: LabelRule) -> bool:
    if isinstance(label, np.ndarray):
        return False
    return label != label if rule.read or rule.dense else label == -1


def _plain(label: Any) -> Any:
    return label if isinstance(label, np.ndarray) else _as_json(label)


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=_as_lists))


def _as_lists(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _is_class(label: Any) -> bool:
    return isinstance(label, int | float) and label >= 0 and label % 1 == 0
