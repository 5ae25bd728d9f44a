"""What each layer's rounding alone does to the model's output."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache, read_json, write_json
from pipeline.core.fingerprint import code_digest
from pipeline.core.memory import release_memory
from pipeline.data.batches import Data
from pipeline.evaluate.distance import relative_squared_error
from pipeline.evaluate.inference import counted_outputs
from pipeline.evaluate.metrics import Scorer
from pipeline.passes.quantize import Quantize
from pipeline.passes.quantize.config import Config
from pipeline.passes.quantize.drafts import drafter
from pipeline.passes.quantize.ranking import attribute_error
from pipeline.passes.quantize.sensitivity import SensitivityModel, Variant

# Each layer costs one run of the float model on this many samples.
_SAMPLES_IF_SMALL, _SAMPLES_IF_LARGE = 16, 4


def layer_effects(
    parent: Artifact,
    options: Quantize,
    calibration: Data | None,
    scorer: Scorer,
    cache: Cache,
    only: Collection[Variant] | None = None,
) -> dict[Variant, float]:
    """Measure the output's relative squared error with each layer alone rounded."""
    calibration = calibration if options.needs_calibration else None
    # A dataloader hook's batches are stored whole, and have a group of one.
    singly = replace(scorer.data, group=min(scorer.data.group, scorer.model.fixed_batch or 1))
    count = _SAMPLES_IF_SMALL if parent.is_small else _SAMPLES_IF_LARGE
    scorer = replace(scorer, data=singly.head(1 if singly.has_large_samples else count))
    in_float: list[str] = []
    if not only:
        # The cached result then serves whichever layers the tuning goes on to keep in float.
        options = options.model_copy(update={"keep_float": ()})
    elif options.kernels.static:
        in_float = [name for name, scheme in only if scheme == "float"]

    def build(folder: Path) -> None:
        draft = drafter(parent, options, calibration, cache)
        model = SensitivityModel(draft(in_float), calibration, cache, only)
        outputs = list(counted_outputs(model.with_rounded(()), scorer))
        sizes = [x.size for x in outputs]
        exact = _flat(outputs, sizes)

        def measure(variants: Sequence[Variant]) -> float:
            rounded = counted_outputs(model.with_rounded(variants), scorer)
            return relative_squared_error(exact, _flat(rounded, sizes))

        # A layer has one scheme at a time. Those of a finished model can all be mixed.
        schemes = defaultdict[str, list[Variant]](list)
        for variant in model.variants:
            schemes["" if only else variant[1]].append(variant)
        errors = {k: x for v in schemes.values() for k, x in attribute_error(v, measure).items()}
        rows = [[*variant, errors[variant]] for variant in model.variants]
        write_json(folder / "effects.json", rows)

    key = [
        [parent.key, repr(Config.of(options)), sorted(only or ()), options.keep_float],
        [calibration and calibration.fingerprint, scorer.data.fingerprint, scorer.model.task],
        code_digest(),
    ]
    rows = read_json(cache.entry("effects", key, build) / "effects.json")
    release_memory()
    return {(name, scheme): error for name, scheme, error in rows}


def _flat(outputs: Iterable[np.ndarray], sizes: list[int]) -> np.ndarray:
    """Join the outputs, each cut or padded to its size, since rounding can change a length."""
    pairs = zip(outputs, sizes, strict=True)
    parts = [np.pad(x.ravel()[:size], (0, max(size - x.size, 0))) for x, size in pairs]
    return np.concatenate(parts, dtype=np.float64)
