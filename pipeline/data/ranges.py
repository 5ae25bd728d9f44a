"""The range of values that a model was judged on."""

from collections import defaultdict
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from pathlib import Path

import numpy as np

from pipeline.core.cache import Cache, read_json, write_json
from pipeline.core.fingerprint import code_digest
from pipeline.data.batches import Data
from pipeline_runtime.preprocessing.ranges import measures_of
from pipeline_runtime.signature import ValueRange

_DIGITS, _RARE = 2, 0.02


def value_ranges(calibration: Data | None, evaluation: Data, cache: Cache) -> dict[str, ValueRange]:
    """Return the range of each input of floats."""
    # Scales cover all of calibration, but a rare sample of evaluation proves little beyond them.
    parts = [(data, share) for data, share in ((calibration, 0), (evaluation, _RARE)) if data]

    def build(folder: Path) -> None:
        found: dict[str, list[np.ndarray]] = defaultdict(list)
        for data, share in parts:
            for name, rows in _each_measured(data).items():
                found[name].append(np.quantile(rows, share, axis=0, method="lower"))
                found[name].append(np.quantile(rows, 1 - share, axis=0, method="higher"))
        ranges = {name: _covering(np.array(ends)).model_dump() for name, ends in found.items()}
        write_json(folder / "ranges.json", ranges)

    key = [[data.store.fingerprint for data, _ in parts], code_digest()]
    stored = read_json(cache.entry("ranges", key, build, quiet=True) / "ranges.json")
    return {name: ValueRange(**fields) for name, fields in stored.items()}


def _each_measured(data: Data) -> dict[str, list[tuple[float, ...]]]:
    found: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    for batch in data.store:
        for name, array in batch.arrays.items():
            if array.dtype.kind == "f":
                found[name] += filter(None, map(measures_of, np.atleast_1d(array)))
    return {name: rows for name, rows in found.items() if rows}


def _covering(measures: np.ndarray) -> ValueRange:
    """Keep only two digits, since a report must not give a sample's exact value away."""
    (low, _, least), (_, high, most) = measures.min(axis=0), measures.max(axis=0)
    down, up = (Context(_DIGITS, way).create_decimal for way in (ROUND_FLOOR, ROUND_CEILING))
    ends = {"low": down(low), "high": up(high), "least_rms": down(least), "most_rms": up(most)}
    return ValueRange(**{name: float(end) for name, end in ends.items()})
