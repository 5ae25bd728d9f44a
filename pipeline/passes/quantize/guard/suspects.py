"""Finding the few noisy layers among many, by halving the noisiest group again and again."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")
# A cheaper group is taken whole, to save the trials for the others.
_NEGLIGIBLE = 0.02


class Suspects(Generic[T]):
    def __init__(
        self,
        layers: Sequence[T],
        measure: Callable[[Sequence[T]], np.ndarray],
        trials: int,
        price: Callable[[Sequence[T]], float] = lambda group: 1,
    ) -> None:
        """``measure`` gives the multiples of the allowed noise with only some layers rounded.

        ``price`` gives what taking them costs, from 0 to 1. Most noise for the price goes first.
        """
        self._measure, self._trials, self._price = measure, trials, price
        self._groups = {tuple(layers): measure(layers)} if layers else {}

    @property
    def noise(self) -> float:
        """Predicted, of the layers that have not been taken."""
        return float(self._total.max())

    @property
    def _total(self) -> np.ndarray:
        return sum(self._groups.values(), np.zeros(1))

    def take_until(self, noise: float) -> list[T]:
        """The noisiest layers, at least one. Once the trials are spent, they go group by group."""
        taken: list[T] = []
        while self._groups and (self.noise > noise or not taken):
            worst = self._total.argmax()
            shares = {group: x[worst] / self._price(group) for group, x in self._groups.items()}
            group = max(shares, key=shares.__getitem__)
            del self._groups[group]
            if len(group) == 1 or self._trials <= 0 or self._price(group) < _NEGLIGIBLE:
                taken += group
                continue
            for half in group[: len(group) // 2], group[len(group) // 2 :]:
                self._groups[half] = self._measure(half)
                self._trials -= 1
        return taken
