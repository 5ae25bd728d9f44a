"""Finding the noisy layers among many, in a bounded number of runs of the model.

A run for each layer takes a time that grows with the square of the model's depth. So neighbours are
measured as a group, and the noisiest group is halved while runs are left. The errors of independent
layers add up, so the groups' errors predict that of the whole model.
"""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from pipeline.core.progress import track

T = TypeVar("T")
E = TypeVar("E")
MOST_RUNS = 128
# A cheaper group is taken whole, to save the trials for the others.
_NEGLIGIBLE = 0.02


def attribute_error(layers: Sequence[T], measure: Callable[[Sequence[T]], float]) -> dict[T, float]:
    """Return each layer's error. ``measure`` gives the error with only some layers rounded.

    A group that stays whole shares its error equally among its layers.
    """
    count = len(layers) if len(layers) <= MOST_RUNS else MOST_RUNS // 2
    groups = track(_cut(tuple(layers), count), "Measuring layers", count)
    errors = {group: measure(group) for group in groups}
    if halvings := (min(len(layers), MOST_RUNS) - count) // 2:
        for _ in track(range(halvings), "Measuring the noisiest layers", halvings):
            worst = max((group for group in errors if len(group) > 1), key=errors.__getitem__)
            _halve(errors, worst, measure)
    shares = {layer: error / len(group) for group, error in errors.items() for layer in group}
    return {layer: shares[layer] for layer in layers}


class Suspects(Generic[T]):
    """Gives up the noisiest layers a few at a time, and measures only as much as that takes."""

    def __init__(
        self,
        layers: Sequence[T],
        measure: Callable[[Sequence[T]], np.ndarray],
        trials: int,
        price: Callable[[Sequence[T]], float] = lambda group: 1,
    ) -> None:
        """Measure all the layers together.

        ``measure`` gives the multiples of the allowed noise with only some layers rounded.
        ``price`` gives what taking them costs, from 0 to 1. Most noise for the price goes first.
        """
        self._measure, self._trials, self._price = measure, trials, price
        self._groups = {tuple(layers): measure(layers)} if layers else {}

    @property
    def noise(self) -> float:
        """Predict the noise of the layers that have not been taken."""
        return float(self._total.max())

    @property
    def _total(self) -> np.ndarray:
        return sum(self._groups.values(), np.zeros(1))

    def take_until(self, noise: float) -> list[T]:
        """Take the noisiest layers, at least one, until the rest have no more than this noise.

        Once the trials are spent, whole groups are taken.
        """
        taken: list[T] = []
        while self._groups and (self.noise > noise or not taken):
            worst = self._total.argmax()
            shares = {group: x[worst] / self._price(group) for group, x in self._groups.items()}
            group = max(shares, key=shares.__getitem__)
            if len(group) == 1 or self._trials <= 0 or self._price(group) < _NEGLIGIBLE:
                del self._groups[group]
                taken += group
            else:
                _halve(self._groups, group, self._measure)
                self._trials -= 2
        return taken


def _halve(
    errors: dict[tuple[T, ...], E], group: tuple[T, ...], measure: Callable[[Sequence[T]], E]
) -> None:
    """Replace a group's error by those of its two halves."""
    del errors[group]
    errors.update({half: measure(half) for half in _cut(group, 2)})


def _cut(layers: tuple[T, ...], count: int) -> list[tuple[T, ...]]:
    return [layers[len(layers) * i // count : len(layers) * (i + 1) // count] for i in range(count)]
