"""Whether a model gives a sample the same outputs in a batch as alone.

It does not if it takes one scale for a whole tensor, or mixes its samples in any other way.
"""

from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache, read_json, write_json
from pipeline.core.fingerprint import code_digest
from pipeline.data.batches import Data
from pipeline.sessions import Settings, session_for
from pipeline_runtime.batching import MASK, Arrays, Batch, join, shape_key
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.runners import run_batch
from pipeline_runtime.sessions.session import VERSION
from pipeline_runtime.signature import Signature

_LOOKED_AT, _TRIED = 64, 4
# As shares of an output's largest value. Kernels add in another order for more rows.
_TOLERANCE, _IN_FLOAT16 = 1e-4, 1e-2


def can_batch(
    final: Artifact, model: Signature, samples: Data, settings: Settings, cache: Cache
) -> bool:
    """Try it on a few real samples. A model that cannot be tried is run on one at a time."""
    if model.is_random or model.fixed_batch == 1 or samples.has_large_samples:
        return False

    def build(folder: Path) -> None:
        chosen = _of_one_shape(samples)[: min(_TRIED, model.fixed_batch or _TRIED)]
        write_json(
            folder / "found.json", len(chosen) > 1 and _are_apart(final, model, chosen, settings)
        )

    key = [
        final.key,
        samples.fingerprint,
        settings.model_dump(exclude={"threads"}),
        code_digest(),
        VERSION,
    ]
    return bool(read_json(cache.entry("batching", key, build, quiet=True) / "found.json"))


def _of_one_shape(samples: Data) -> list[Arrays]:
    some, groups = [x.arrays for x in islice(samples.store, _LOOKED_AT)], defaultdict(list)
    for sample in some:
        groups[shape_key(sample)].append(sample)
    most = max(groups.values(), key=len)
    if len(most) >= _TRIED or MASK not in some[0]:
        return most
    shortest = min(sample[MASK].shape[-1] for sample in some)
    return [
        {k: x[..., :shortest] if x.shape == s[MASK].shape else x for k, x in s.items()}
        for s in some
    ]


def _are_apart(
    final: Artifact, model: Signature, samples: list[Arrays], settings: Settings
) -> bool:
    if len(set(map(shape_key, samples))) > 1:
        return False
    session, tolerance = (
        session_for(final.model_path, settings),
        _IN_FLOAT16 if "fp16" in final.precision else _TOLERANCE,
    )
    try:
        together = run_batch(session, Batch(join(samples), samples), model)
        alone = [run_batch(session, Batch(sample, [None]), model) for sample in samples]
    except PipelineError:
        return False
    for name, found in together.items():
        if any(outputs[name].shape != (1, *found.shape[1:]) for outputs in alone) or len(
            found
        ) != len(samples):
            return False
        expected = np.concatenate([outputs[name] for outputs in alone]).astype(np.float64)
        limit = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        if not np.allclose(found, expected, rtol=0, atol=limit, equal_nan=True):
            return False
    return True
