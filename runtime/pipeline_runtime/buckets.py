"""Padding batches to a few shapes, so that each shape comes often enough for a CUDA graph."""

import numpy as np

from pipeline_runtime.batching import MASK, Arrays, batch_size, repeat_to
from pipeline_runtime.signature import Signature

_SHORTEST = 16
# A larger batch keeps the GPU busy without a graph, and padding it would only add work.
_LARGEST_BATCH = 32


def bucket(size: int) -> int:
    """Round up to the next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    step = 2 ** max((size - 1).bit_length() - 2, 0)
    return -(-size // step) * step


def with_bucket_length(inputs: Arrays, signature: Signature, longest: int) -> Arrays:
    """Pad a batch of texts to a bucket's length, but not beyond ``longest``."""
    *_, length = shape = inputs[MASK].shape
    missing = max(min(bucket(max(length, _SHORTEST)), longest) - length, 0)
    widths, fills = [*[(0, 0)] * (len(shape) - 1), (0, missing)], signature.padding
    return {
        name: np.pad(x, widths, constant_values=fills.get(name, 0)) if x.shape == shape else x
        for name, x in inputs.items()
    }


def with_bucket_size(inputs: Arrays) -> Arrays:
    size = batch_size(inputs)
    return repeat_to(inputs, bucket(size)) if size < _LARGEST_BATCH else inputs
