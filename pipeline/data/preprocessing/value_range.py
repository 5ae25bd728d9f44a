"""Catching an image hook that normalizes differently from the model's own config."""

from typing import Any

from PIL import Image

from pipeline.core.errors import PipelineError
from pipeline.data.store import Store

_SAMPLES = 64
# Resampling overshoots a little, and dark or washed-out images do not fill the range.
_OVERSHOOT, _LEAST_COVER = 0.1, 0.6


def range_warning(samples: Store, processor: Any, input_name: str) -> str | None:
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
