"""ImageNet hooks, and a starting point for your own."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pipeline import Registry


@Registry.register_pre_process()
def imagenet_pre_process(
    dataset: Any, processor: Callable[[Any], dict[str, np.ndarray]], seed: int = 42
) -> Iterator[tuple[dict[str, np.ndarray], int | None]]:
    """Yield ``(inputs, label)`` one image at a time; the pipeline caches them on disk.

    ``dataset`` holds only the rows drawn for this run, and their labels are already the model's
    class indices. ``processor`` resizes and normalizes as the model's own config says. ``seed``
    comes from the recipe.
    """
    for row in dataset.shuffle(seed=seed):
        yield processor(row["image"]), row["label"]


@Registry.register_post_process()
def imagenet_post_process(logits: np.ndarray) -> np.ndarray:
    """Return the predicted class of each image in a batch."""
    return logits.argmax(axis=1)
