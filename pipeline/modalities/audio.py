"""Recordings, as the wave or the spectrogram that a model's feature extractor makes of them."""

from collections.abc import Sequence
from typing import Any

from pipeline.modalities.base import Modality, ModelParts
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.audio import AudioReader, noise
from pipeline_runtime.signature import TensorSpec

# About a second, in samples and in frames.
_USUAL_WAVE, _USUAL_FRAMES = 16000, 50


class Audio(AudioReader, Modality):
    input_role = "audio"

    def example(self, model: ModelParts, random: Any) -> dict[str, Any]:
        import torch

        if not model.audio_processor:
            raise PipelineError(f"model: {model.name} has no preprocessor_config.json for audio")
        arrays = noise(model.audio_processor, seconds=1)
        return {name: torch.tensor(array) for name, array in arrays.items()}

    def input_specs(self, specs: Sequence[TensorSpec], model: ModelParts) -> tuple[TensorSpec, ...]:
        """Return the specs, with each axis that follows the recording's length made dynamic."""
        short, long = (noise(model.audio_processor, seconds) for seconds in (1, 2))

        def freed(spec: TensorSpec) -> TensorSpec:
            sizes = zip(short[spec.name].shape[1:], long[spec.name].shape[1:], strict=True)
            shape = ("batch", *(a if a == b else "time" for a, b in sizes))
            return spec.model_copy(update={"shape": shape})

        return tuple(map(freed, specs))

    def with_usual_lengths(self, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        known = {"usual_length": _USUAL_FRAMES if specs[0].shape[2:] else _USUAL_WAVE}
        is_free = (any(type(axis) is str for axis in spec.shape[1:2]) for spec in specs)
        pairs = zip(specs, is_free, strict=True)
        return tuple(spec.model_copy(update=known if free else {}) for spec, free in pairs)
