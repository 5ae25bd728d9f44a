"""Which samples can share a call, and still get the outputs that they get alone.

None can if the model takes one scale for a whole tensor, or mixes its samples in any other way.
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
from pipeline_runtime.batching import MASK, Arrays, Batching, can_join, shape_key
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.runners import Runnable, run_together
from pipeline_runtime.sessions.session import VERSION
from pipeline_runtime.signature import Signature

_LOOKED_AT, _TRIED, _TRIED_PADDED = 64, 4, 8
# As shares of an output's largest value. Kernels add in another order for more rows.
_TOLERANCE, _IN_FLOAT16 = 1e-4, 1e-2


def find_batching(
    final: Artifact, model: Signature, samples: Data, settings: Settings, cache: Cache
) -> Batching:
    """Find which samples can share a call, by trying a few real ones.

    A model that cannot be tried is run on one sample at a time.
    """
    if model.is_random or model.fixed_batch == 1 or samples.has_large_samples:
        return "alone"
    tolerance = _IN_FLOAT16 if "fp16" in final.precision else _TOLERANCE

    def build(folder: Path) -> None:
        some, found = [x.arrays for x in islice(samples.store, _LOOKED_AT)], "alone"
        session = session_for(final.model_path, settings)
        for kind, chosen in (
            ("same_shape", _of_one_shape(some)),
            ("padded", _of_unlike_lengths(some, model)),
        ):
            if not _are_apart(session, model, chosen[: model.fixed_batch], tolerance):
                break
            found = kind
        write_json(folder / "found.json", found)

    kernels = settings.model_dump(exclude={"threads"})
    key = [final.key, samples.fingerprint, model.model_dump(), kernels, code_digest(), VERSION]
    return read_json(cache.entry("batching", key, build, quiet=True) / "found.json")


def _of_one_shape(samples: list[Arrays]) -> list[Arrays]:
    """Return samples of the commonest shape, or else texts that are cut to one length."""
    groups = defaultdict(list)
    for sample in samples:
        groups[shape_key(sample)].append(sample)
    most = max(groups.values(), key=len)
    if len(most) >= _TRIED or MASK not in samples[0]:
        return most[:_TRIED]
    length = min(sample[MASK].shape[-1] for sample in samples[:_TRIED])
    return [
        {name: x[..., :length] if x.shape == own[MASK].shape else x for name, x in own.items()}
        for own in samples[:_TRIED]
    ]


def _of_unlike_lengths(samples: list[Arrays], model: Signature) -> list[Arrays]:
    is_text = model.takes_text and MASK in model.names
    return [*{shape_key(x): x for x in samples}.values()][:_TRIED_PADDED] if is_text else []


def _are_apart(
    session: Runnable, model: Signature, samples: list[Arrays], tolerance: float
) -> bool:
    if len(samples) < 2 or not all(can_join(samples[0], sample) for sample in samples):
        return False
    try:
        together = run_together(session, samples, model)
        alone = [run_together(session, [sample], model)[0] for sample in samples]
    except (PipelineError, IndexError):  # an output may have no axis at all
        return False
    pairs = zip(together, alone, strict=True)
    return all(
        _is_same(found[name], x, tolerance) for found, own in pairs for name, x in own.items()
    )


def _is_same(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if object in (found.dtype, expected.dtype):
        return np.array_equal(found, expected)
    expected = expected.astype(np.float64)
    # What stands for minus infinity would hide any difference.
    sizes = np.abs(expected[np.isfinite(expected) & (expected > -1e4)])
    limit = tolerance * sizes.max(initial=0)
    return found.shape == expected.shape and np.allclose(found, expected, 1e-6, limit, True)
