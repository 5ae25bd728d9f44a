"""Describing a feature extractor, and checking the description on sounds."""

from typing import Any

import numpy as np

from pipeline_runtime.batching import MASK
from pipeline_runtime.preprocessing.features import AudioFeatures
from pipeline_runtime.preprocessing.specs import AudioSpec, MelSpec

_TOLERANCE = 1e-3


def audio_spec(extractor: Any) -> AudioSpec | None:
    """Describe an extractor, or return ``None`` if the description gives other features."""
    mel = None
    if window := getattr(extractor, "n_samples", None):
        sizes = {"bands": extractor.feature_size, "frame": extractor.n_fft}
        mel = MelSpec(**sizes, hop=extractor.hop_length, window=window)
    spec = AudioSpec(
        sampling_rate=extractor.sampling_rate,
        do_normalize=getattr(extractor, "do_normalize", False),
        return_attention_mask=bool(extractor.return_attention_mask),
        mel=mel,
    )
    ours, random = AudioFeatures(spec), np.random.default_rng(0)
    if ours.model_input_names[0] != extractor.model_input_names[0]:
        return None
    longest = window or spec.sampling_rate
    for length in (longest // 7, longest):
        wave = (random.normal(0.01, 0.1, length) * np.linspace(0, 1, length)).astype(np.float32)
        options: dict[str, Any] = {
            "sampling_rate": spec.sampling_rate,
            "return_attention_mask": True,
        }
        found, expected = ours(wave, **options), extractor(wave, **options)
        for name in (ours.model_input_names[0], MASK):
            own = np.asarray(expected[name])
            if own.shape != found[name].shape or np.abs(own - found[name]).max() > _TOLERANCE:
                return None
    return spec
