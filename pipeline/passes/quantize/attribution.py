"""Finding each layer's share of an error, in a bounded number of runs of the model.

A run for each layer takes a time that grows with the square of the model's depth. So the layers of
a deep model are measured in groups of neighbours, and the noisiest groups are halved while runs are
left. The errors of independent layers add up, so a group that stays whole is shared out equally.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from pipeline.core.progress import track

T = TypeVar("T")
MOST_RUNS = 128


def attribute_error(layers: Sequence[T], measure: Callable[[Sequence[T]], float]) -> dict[T, float]:
    """Return each layer's error. ``measure`` gives the error with only some layers rounded."""
    runs = min(len(layers), MOST_RUNS)
    waiting = _cut(tuple(layers), runs if runs == len(layers) else runs // 2)
    errors: dict[tuple[T, ...], float] = {}
    for _ in track(range(runs), "Measuring layers", runs):
        if not waiting:
            worst = max((group for group in errors if len(group) > 1), key=errors.__getitem__)
            del errors[worst]
            waiting = _cut(worst, 2)
        group = waiting.pop(0)
        errors[group] = measure(group)
    shares = {layer: error / len(group) for group, error in errors.items() for layer in group}
    return {layer: shares[layer] for layer in layers}


def _cut(layers: tuple[T, ...], count: int) -> list[tuple[T, ...]]:
    return [layers[len(layers) * i // count : len(layers) * (i + 1) // count] for i in range(count)]
