"""The training samples one by one, and in batches that fit in memory."""

from collections.abc import Iterable, Iterator

import numpy as np
from torch import Tensor

from pipeline.data.batches import Data
from pipeline.passes.optimize.rewrite import Decline
from pipeline.passes.training.augment import varied
from pipeline.passes.training.network import Network
from pipeline_runtime.batching import MASK, Arrays, can_join, join, repeat_to, sample_at
from pipeline_runtime.signature import Signature

_FEWEST = 32
_HELD_OUT_SHARE, _MOST_HELD_OUT = 8, 512
_BATCH_BYTES = 2**30
_LARGEST_BATCH = 32
_VARIED_SHARE = 0.75


class Samples:
    """The last samples are held out, so that no pass fits a weight to them."""

    def __init__(self, data: Data | None, signature: Signature, augments: bool) -> None:
        if signature.runs_singly:
            raise Decline("an input does not have its samples on the first axis")
        if data is None or (count := data.sample_count) < _FEWEST:
            raise Decline(f"it needs {_FEWEST} or more samples beside those of the evaluation")
        self._store, self.signature, self._augments = data.store, signature, augments
        self._places = [(at, i) for at, size in enumerate(data.store.sizes) for i in range(size)]
        self.for_fitting = range(count - min(count // _HELD_OUT_SHARE, _MOST_HELD_OUT))
        self.held_out = range(len(self.for_fitting), count)
        self._most_values = 0.0

    def __getitem__(self, number: int) -> Arrays:
        batch, index = self._places[number]
        return sample_at(self._store[batch].arrays, index)

    def varied(self, number: int, random: np.random.Generator) -> Arrays:
        """Return a sample, mostly mixed with another from its own side of the hold-out."""
        side = self.held_out if number in self.held_out else self.for_fitting
        if not self._augments or random.random() > _VARIED_SHARE:
            return self[number]
        return varied(self[number], self[side[random.integers(len(side))]], self.signature, random)

    @property
    def example(self) -> Arrays:
        """Return the smallest batch that the model takes."""
        return repeat_to(self[0], self.signature.fixed_batch or 1)

    def size_batches_for(self, network: Network) -> None:
        """Limit the batches by the memory that the network took in its last run, on ``example``."""
        self._most_values = _values(self.example) * _BATCH_BYTES / network.run_bytes

    def batches(self, samples: Iterable[Arrays]) -> Iterator[tuple[Arrays, int]]:
        """Yield each batch, and how many samples it has before any is repeated to fill it."""
        pending: list[Arrays] = []
        for sample in samples:
            if pending and not self._fits(pending, sample):
                yield self._joined(pending)
                pending = []
            pending.append(sample)
        if pending:
            yield self._joined(pending)

    def _fits(self, pending: list[Arrays], sample: Arrays) -> bool:
        count, fixed = len(pending) + 1, self.signature.fixed_batch
        is_small = count * max(map(_values, [*pending, sample])) <= self._most_values
        has_room = count <= fixed if fixed else is_small and count <= _LARGEST_BATCH
        return has_room and can_join(pending[0], sample)

    def _joined(self, samples: list[Arrays]) -> tuple[Arrays, int]:
        batch = join(samples, self.signature.padding)
        return repeat_to(batch, self.signature.fixed_batch or len(samples)), len(samples)


def _values(sample: Arrays) -> int:
    return sum(map(np.size, sample.values()))


def real_rows(tensor: Tensor, batch: Arrays, has_tokens: bool) -> Tensor:
    """Return a value as a matrix, without the rows of any padding."""
    mask = batch.get(MASK)
    if has_tokens and mask is not None and tensor.shape[: mask.ndim] == mask.shape:
        tensor = tensor[tensor.new_tensor(mask) != 0]
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim > 1 else 1)


def has_tokens(shape: Iterable[object] | None) -> bool:
    """Tell whether a value's second axis could be that of the tokens, and is not two classes'."""
    axes = [*(shape or (None,) * 3)]
    return len(axes) > 2 or (len(axes) == 2 and not isinstance(axes[1], int))
