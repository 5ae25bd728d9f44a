"""Running the user's code on fixed random numbers, without disturbing their own."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def random_state(generators: Iterable[Any] = ()) -> Callable[[], None]:
    """Return a function that restores the global generators, and these of torch's, as they are."""
    import torch

    python, numpy = random.getstate(), np.random.get_state()
    states = [(item, item.get_state()) for item in (torch.default_generator, *generators)]

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in states:
            generator.set_state(state)

    return restore


@contextmanager
def seeded(seed: int, generators: Iterable[Any] = ()) -> Iterator[None]:
    import torch

    generators = list(generators)
    restore = random_state(generators)
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        # torch.manual_seed would reach the GPUs' generators too.
        for generator in (torch.default_generator, *generators):
            generator.manual_seed(seed % 2**63)
        yield
    finally:
        restore()
