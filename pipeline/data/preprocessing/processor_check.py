"""Whether the stored samples are what the model's own processor would have made."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from PIL import Image

from pipeline.data.store import Store, arrays_digest
from pipeline_runtime.batching import MASK, Batch, unpadded
from pipeline_runtime.errors import PipelineError

_SAMPLES = 64
# Preparing every image twice would take long.
_COMPARED_TENSORS = 256
# Resampling overshoots a little, and dark or washed-out images do not fill the range.
_OVERSHOOT, _LEAST_COVER = 0.1, 0.6


def holds_all(stored: Store, expected: Iterable[Batch]) -> bool:
    """Tell whether the ``expected`` samples are all stored, with any padding."""
    is_text = MASK in next(stored.shapes())
    known = {arrays_digest(unpadded(x.arrays)) for x in stored} if is_text else set(stored.digests)
    samples = islice(expected, None if is_text else _COMPARED_TENSORS)
    try:
        return all(arrays_digest(unpadded(sample.arrays)) in known for sample in samples)
    except PipelineError:
        return False  # only the hook can read these rows


def range_warning(samples: Store, processor: Any, input_name: str) -> str | None:
    """Describe images that are normalized in another way than the model's own config says."""
    try:
        ends = [processor(Image.new("RGB", (64, 64), c))[input_name] for c in ("black", "white")]
    except PipelineError:
        return None  # the model has no config to compare with
    arrays = (sample.arrays[input_name] for sample in samples.part(slice(_SAMPLES)))
    lows, highs = zip(*((array.min(), array.max()) for array in arrays), strict=True)
    low, high = float(min(lows)), float(max(highs))
    black, white = float(ends[0].min()), float(ends[1].max())
    span = white - black
    if max(black - low, high - white) <= _OVERSHOOT * span and high - low >= _LEAST_COVER * span:
        return None
    return (
        f"The images' values run from {low:.3g} to {high:.3g}, but the model's own preprocessing "
        f"gives {black:.3g} to {white:.3g}. Check the normalization."
    )
