"""Checking the samples and batches that hooks give."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.core.batching import Arrays, batch_size, sample_at
from pipeline.core.errors import PipelineError
from pipeline.core.signature import Signature
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.data.store import Batch
from pipeline.hooks.faults import kind_of, noting, user_code
from pipeline.hooks.hook import Hook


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
    """A hook's ``(inputs, label)`` items, a batch each. Without a rule, labels are ignored."""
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
    if not isinstance(inputs, Mapping):
        is_a_list = isinstance(inputs, tuple | list) and len(inputs) == len(model.inputs)
        by_position = is_a_list and (len(inputs) > 1 or _is_whole_input(inputs[0], model, batched))
        inputs = dict(zip(model.names, inputs if by_position else [inputs], strict=False))
    arrays = model.conform(inputs, batched)
    _refuse_nan(arrays, model)
    if label is None or rule is None:
        return Batch(arrays, [None] * batch_size(arrays))
    return Batch(arrays, _labels(label, arrays, model, rule, batched))


def _is_whole_input(value: Any, model: Signature, batched: bool) -> bool:
    return np.ndim(value) >= len(model.inputs[0].shape) - (not batched)


def _refuse_nan(arrays: Arrays, model: Signature) -> None:
    """Outside images, some NaN may be padding, or missing values that the model fills in."""
    name, array = next(iter(arrays.items()))
    if model.inputs[0].role == "image" and not np.isfinite(array).all():
        raise PipelineError(f"expected finite numbers, but input {name!r} holds NaN or infinity")
    if array.size > 1 and all(x.dtype.kind == "f" and np.isnan(x).all() for x in arrays.values()):
        raise PipelineError(f"expected numbers, but input {name!r} is all NaN")


def _labels(given: Any, arrays: Arrays, model: Signature, rule: LabelRule, batched: bool) -> Any:
    if rule.fits is None:
        labels = np.asarray(given).reshape(-1).tolist()
    else:
        plain = json.loads(json.dumps(given, default=_as_lists))
        labels = plain if batched and isinstance(plain, list) else [plain]
    if len(labels) != (size := batch_size(arrays)):
        raise PipelineError(f"expected a label for each of {size} samples, but got {len(labels)}")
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
    return label != label if rule.read else label == -1


def _as_lists(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _is_class(label: Any) -> bool:
    return isinstance(label, int | float) and label >= 0 and label % 1 == 0
