"""Recordings, as the wave or the spectrogram that a model's feature extractor makes of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pipeline.core.batching import MASK, Arrays
from pipeline.core.errors import PipelineError
from pipeline.core.signature import Signature, TensorSpec
from pipeline.modalities.base import Modality, ModelParts
from pipeline.modalities.sound import Recording

# Attention's memory grows with the square of the length. Models train on clips of up to this.
_LONGEST_SECONDS = 36
# About a second, in samples and in frames.
_USUAL_WAVE, _USUAL_FRAMES = 16000, 50


class Audio(Modality):
    input_role = "audio"

    def example(self, model: ModelParts, random: Any) -> dict[str, Any]:
        import torch

        if not model.audio_processor:
            raise PipelineError(f"model: {model.name} has no preprocessor_config.json for audio")
        arrays = noise(model.audio_processor, seconds=1)
        return {name: torch.tensor(array) for name, array in arrays.items()}

    def input_specs(self, specs: Sequence[TensorSpec], model: ModelParts) -> tuple[TensorSpec, ...]:
        """An axis is free if it follows the recording's length."""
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

    def row_of(self, item: Any) -> dict[str, Any]:
        return {"audio": Recording.of(item)}

    def raw_in(self, values: np.ndarray, spec: TensorSpec, processor: Callable[[], Any]) -> Any:
        """A model that takes the wave itself still needs it scaled, and perhaps normalized."""
        if len(spec.shape) == 2 and values.squeeze().ndim == 1:
            # Normalizing a wave again changes nothing, so it may be the model's own input too.
            is_ready = values.dtype.kind == "f" and not getattr(processor(), "do_normalize", False)
            wave = {"array": values.squeeze(), "sampling_rate": processor().sampling_rate}
            return None if is_ready else wave
        if values.dtype.kind in "iu" or values.ndim == 1:
            raise PipelineError(
                "expected a wave with its rate: {'array': ..., 'sampling_rate': ...}"
            )
        return None

    def samples(self, recording: Recording, processor: Any, model: Signature) -> Iterator[Arrays]:
        """One for each piece. Only a model of a fixed length gets padding."""
        rate, length = processor.sampling_rate, model.inputs[0].shape[1]
        longest = _LONGEST_SECONDS * rate
        if window := _window(processor):
            longest, length = window, "padded already"
        elif isinstance(length, int):
            short, long = (next(iter(noise(processor, n).values())).shape[1] for n in (1, 2))
            longest = length * rate // (long - short)
        for wave in recording.pieces(rate, longest):
            main, *mask = _extracted(processor, wave, MASK in model.names).values()
            arrays = dict(zip((model.names[0], MASK), (main, *mask), strict=False))
            yield _padded(arrays, length) if isinstance(length, int) else arrays


def noise(processor: Any, seconds: int) -> Arrays:
    """The inputs of a model with this processor. It takes a mask only if that is to get one."""
    wave = np.random.default_rng(0).normal(0, 0.1, seconds * processor.sampling_rate)
    with_mask = processor.return_attention_mask and not _window(processor)
    return _extracted(processor, wave.astype(np.float32), with_mask)


def _window(processor: Any) -> int | None:
    """The samples that Whisper's pads every recording to."""
    return getattr(processor, "n_samples", None)


def _extracted(processor: Any, wave: np.ndarray, with_mask: bool) -> Arrays:
    options = {"sampling_rate": processor.sampling_rate, "return_attention_mask": with_mask}
    is_whispers = type(processor).__name__ == "WhisperFeatureExtractor"
    if is_cut := is_whispers and not (with_mask or processor.dither):
        # All frames of padding are equal, so a few are computed and the last is repeated.
        options["max_length"] = min(processor.n_samples, len(wave) + 2 * processor.n_fft)
    found, name = processor(wave, **options), processor.model_input_names[0]
    main = np.asarray(found[name], np.float32)
    if is_cut:
        main = np.pad(main, [(0, 0), (0, 0), (0, processor.nb_max_frames - main.shape[2])], "edge")
    return {name: main, **({MASK: np.asarray(found[MASK], np.int64)} if with_mask else {})}


def _padded(arrays: Arrays, length: int) -> Arrays:
    return {
        name: np.pad(
            x, [(0, length - size if axis == 1 else 0) for axis, size in enumerate(x.shape)]
        )
        for name, x in arrays.items()
    }
