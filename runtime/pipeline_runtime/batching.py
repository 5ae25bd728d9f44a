"""Joining samples into batches: dense arrays, padded sequences and jagged id lists.

A jagged input is two arrays, ``<name>_values`` with every id, feature by feature, and
``<name>_lengths``, shaped ``[features, batch]``, with the size of each bag.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np

Arrays = dict[str, np.ndarray]
Batching = Literal["alone", "same_shape", "padded"]
"""Which samples can share a call of the model without changing each other's outputs."""

MASK = "attention_mask"
LOGITS, BOXES = "logits", "pred_boxes"
"""The names that transformers gives a detector's outputs."""


PREDICTION = "post_process/prediction"
"""The key under which a classifier's outputs hold the post-process hook's result."""


@dataclass(frozen=True)
class Batch:
    arrays: Arrays
    labels: Sequence[Any]
    """One for each sample; ``None`` where a sample has no label."""


def first(outputs: Arrays) -> np.ndarray:
    return next(iter(outputs.values()))


def jagged_pairs(names: Collection[str]) -> Mapping[str, str]:
    """Return the name of each jagged input's lengths, under the name of its values."""
    return _jagged_pairs(*names)


@lru_cache
def _jagged_pairs(*names: str) -> Mapping[str, str]:
    stems = (name.removesuffix("values") for name in names if name.endswith("_values"))
    return {f"{stem}values": f"{stem}lengths" for stem in stems if f"{stem}lengths" in names}


def batch_size(batch: Arrays) -> int:
    for lengths in jagged_pairs(batch).values():
        return batch[lengths].shape[1]
    return len(next(iter(batch.values())))


def can_join(first: Arrays, second: Arrays) -> bool:
    """Tell whether two batches can be joined. Unequal lengths need a mask to hide the padding."""
    lengths = jagged_pairs(first).values()
    return all(
        first[name].shape[1:] == second[name].shape[1:] or _is_padded(name, first)
        for name in first
        if name not in lengths
    )


def _is_padded(name: str, batch: Arrays) -> bool:
    return MASK in batch and batch[name].shape == batch[MASK].shape


def join(batches: Sequence[Arrays], padding: Mapping[str, int] | None = None) -> Arrays:
    """Join batches into one. ``padding`` holds the fill of inputs that are not padded with 0."""
    joined: Arrays = {}
    for values, lengths in jagged_pairs(batches[0]).items():
        features = [np.split(b[values], b[lengths].sum(axis=1).cumsum()[:-1]) for b in batches]
        joined[values] = np.concatenate([ids for f in zip(*features, strict=True) for ids in f])
        joined[lengths] = np.concatenate([batch[lengths] for batch in batches], axis=1)
    for name in batches[0].keys() - joined.keys():
        arrays = [batch[name] for batch in batches]
        if _is_padded(name, batches[0]) and len(widths := {a.shape[-1] for a in arrays}) > 1:
            shape = (sum(map(len, arrays)), *arrays[0].shape[1:-1], max(widths))
            joined[name], start = np.full(shape, (padding or {}).get(name, 0), arrays[0].dtype), 0
            for array in arrays:
                joined[name][start : (start := start + len(array)), ..., : array.shape[-1]] = array
        else:
            joined[name] = np.concatenate(arrays)
    return {name: joined[name] for name in batches[0]}


def sample_at(batch: Arrays, index: int) -> Arrays:
    sample = {name: array[index : index + 1] for name, array in batch.items()}
    for values, lengths in jagged_pairs(batch).items():
        bags = np.split(batch[values], batch[lengths].ravel().cumsum()[:-1])
        sample[values] = np.concatenate(bags[index :: batch_size(batch)])
        sample[lengths] = batch[lengths][:, index : index + 1]
    return sample


def repeat_to(batch: Arrays, size: int) -> Arrays:
    """Return the batch, cut or repeated to ``size`` samples."""
    count = batch_size(batch)
    return batch if count == size else join([sample_at(batch, i % count) for i in range(size)])


def zero_padding(output: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a per-token output with zeros at the padded positions, where it means nothing."""
    return np.where(np.expand_dims(mask != 0, tuple(range(mask.ndim, output.ndim))), output, 0)


def unpadded(sample: Arrays) -> Arrays:
    if MASK not in sample or sample[MASK].ndim != 2:
        return sample
    real, shape = sample[MASK][0] != 0, sample[MASK].shape
    return {name: x[:, real] if x.shape == shape else x for name, x in sample.items()}


def shape_key(sample: Arrays) -> tuple[tuple[int, ...], ...]:
    """Return a key that is equal for the samples which can be joined without padding."""
    jagged = jagged_pairs(sample)
    return tuple(array.shape for name, array in sample.items() if name not in jagged)
