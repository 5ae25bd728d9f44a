"""Inputs that need no dataset, for checking that two graphs agree."""

from collections.abc import Mapping, Sequence

import numpy as np

from pipeline_runtime.batching import Arrays, jagged_pairs
from pipeline_runtime.signature import TensorSpec

LARGEST_BAG = 3
_WAVE, _WAVE_STEP = 8000, 641


def synthetic_inputs(
    specs: Sequence[TensorSpec],
    sample_shapes: Mapping[str, tuple[int, ...]],
    batch: int,
    shorter_by: int = 0,
    seed: int = 0,
) -> Arrays:
    """Make up a batch of inputs for a model.

    Dynamic axes take their size from ``sample_shapes``, less ``shorter_by``. Read as masks, the
    first sample is whole, the second is padded on both sides and has a hole, and the third is fully
    masked. Where the model fixes the batch to one, a larger ``batch`` gives the second. Some bags
    are empty.
    """
    random = np.random.default_rng([seed, batch])
    by_name, inputs = {spec.name: spec for spec in specs}, {}
    for values, lengths in jagged_pairs(by_name).items():
        features, bags = by_name[lengths].shape
        sizes = random.integers(
            0, LARGEST_BAG + 1, (int(features), bags if type(bags) is int else batch)
        )
        sizes[:, 0], sizes[0, 1:2] = LARGEST_BAG, 0
        inputs[lengths] = sizes
        inputs[values] = synthetic_ids(by_name[values], sizes.sum(axis=1), random)
    for spec in specs:
        if spec.name not in inputs:
            shape = _shape(spec, sample_shapes[spec.name], batch, shorter_by)
            inputs[spec.name] = _dense(spec, shape, batch, random)
    return {
        spec.name: inputs[spec.name].astype(str if spec.dtype == "object" else spec.dtype)
        for spec in specs
    }


def shortened(size: int, steps: int) -> int:
    """Shorten an axis. A wave takes long steps, since one sample less gives as many frames."""
    return max(1, size - steps * (_WAVE_STEP if size >= _WAVE else 1))


def _shape(spec: TensorSpec, sample: tuple[int, ...], batch: int, shorter_by: int) -> list[int]:
    if not spec.has_rank:
        return [batch, *sample]
    wanted = [batch, *(shortened(size, shorter_by) for size in sample)]
    if len(sample) == len(spec.shape):
        # The sample is a whole call, in which an axis of one is probably the batch.
        wanted = [batch if size == 1 else shortened(size, shorter_by) for size in sample]
    return [d if type(d) is int else w for d, w in zip(spec.shape, wanted, strict=True)]


def synthetic_ids(spec: TensorSpec, counts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Draw ``counts`` ids for each feature of a jagged input, inside that feature's embedding."""
    return random.integers(np.broadcast_to(spec.id_limits or 2, len(counts)).repeat(counts))


def _dense(
    spec: TensorSpec, shape: list[int], batch: int, random: np.random.Generator
) -> np.ndarray:
    if np.dtype(spec.dtype).kind == "f":
        # Lone numbers are often settings, such as a speed, that must not come near 0.
        return random.standard_normal(shape) if shape[1:] else random.uniform(0.5, 1.5, shape)
    if not shape:
        return np.array(1 if spec.default is None else spec.default)
    if spec.id_limits:
        return random.integers(0, spec.id_limits[0], shape)
    # 0 and 1 are valid both as ids and as a mask.
    array = random.integers(0, 2, shape)
    array[0], array[2:3] = 1, 0
    if len(shape) > 1:
        position = np.arange(shape[-1])
        second = slice(1, 2) if len(array) > 1 or batch == 1 else slice(1)
        array[second] = (position % 4 != 0) & (position < shape[-1] - 1)
    return array
