"""Texts that a model has not been trained on, made of ones that it may have been.

A fine-tuned encoder is so sure of its training texts that they hide nearly all of a candidate's
loss. Spliced ones show about as much as new texts do.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.core.cache import Cache
from pipeline.data.store import Store, write_batches
from pipeline.evaluate.metrics import Scorer
from pipeline_runtime.batching import Arrays, Batch, sample_at


def with_spliced_texts(scorer: Scorer, cache: Cache) -> Scorer | None:
    """Return a scorer of texts of the same shapes, whose labels no longer hold."""
    store, model = scorer.data.store, scorer.model
    if not model.takes_text or model.runs_singly:
        return None

    def build(folder: Path) -> None:
        from pipeline.passes.training.augment import varied

        random = np.random.default_rng(0)
        others = [sample for batch in store for sample in _samples(batch)]

        def spliced(batch: Batch) -> Batch:
            pairs = ((x, others[random.integers(len(others))]) for x in _samples(batch))
            ids = np.concatenate([varied(*pair, model, random)["input_ids"] for pair in pairs])
            return Batch(batch.arrays | {"input_ids": ids}, batch.labels)

        write_batches(folder, map(spliced, store))

    folder = cache.entry("spliced", [store.fingerprint, store.labels], build, quiet=True)
    return replace(scorer, data=replace(scorer.data, store=Store(folder)), custom=())


def _samples(batch: Batch) -> list[Arrays]:
    return [sample_at(batch.arrays, index) for index in range(len(batch.labels))]
