"""Recordings, as the wave or the spectrogram that a model's feature extractor makes of them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pipeline_runtime.batching import MASK, Arrays
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.base import ModalityName, Reader, Setting
from pipeline_runtime.preprocessing.sound import Recording
from pipeline_runtime.signature import Signature, TensorSpec

# Attention's memory grows with the square of the length. Models train on clips of up to this.
_LONGEST_SECONDS = 36


class AudioReader(Reader):
    name: ModalityName = "audio"
    suffixes = (
        ".wav",
        ".flac",
        ".mp3",
        ".ogg",
        ".oga",
        ".opus",
        ".aif",
        ".aiff",
        ".au",
        ".caf",
        ".sph",
    )
    is_slow = True

    def row_of(self, item: Any) -> dict[str, Any]:
        return {"audio": Recording.of(item)}

    def raw_in(self, values: np.ndarray, spec: TensorSpec, processor: Callable[[], Any]) -> Any:
        """Return an array as a recording if it must still be scaled or normalized."""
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

    def pieces(self, recording: Recording, processor: Any, model: Signature) -> Iterator[Arrays]:
        """Yield the inputs for each piece. Only a model of a fixed length gets padding."""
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

    def samples(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        recordings = map(recording_in, rows)
        return ((x, None) for own in recordings for x in self.pieces(own, processor, setting.model))


def recording_in(row: Any) -> Recording:
    if not isinstance(row, Mapping) or ("sampling_rate" in row and "array" in row):
        return Recording.of(row)
    found = [cell for cell in row.values() if isinstance(cell, Recording)]
    if "audio" not in row and len(found) != 1:
        raise PipelineError(
            f"data: expected a folder of recordings or a column of audio, but got {listing(row)}"
        )
    return Recording.of(row["audio"]) if "audio" in row else found[0]


def noise(processor: Any, seconds: int) -> Arrays:
    """Return a model's inputs for random noise, with a mask only if its processor needs one."""
    wave = np.random.default_rng(0).normal(0, 0.1, seconds * processor.sampling_rate)
    with_mask = processor.return_attention_mask and not _window(processor)
    return _extracted(processor, wave.astype(np.float32), with_mask)


def _window(processor: Any) -> int | None:
    """Return the length in samples that Whisper's processor pads to, or ``None`` for others."""
    return getattr(processor, "n_samples", None)


def _padded(arrays: Arrays, length: int) -> Arrays:
    return {
        name: np.pad(
            x, [(0, length - size if axis == 1 else 0) for axis, size in enumerate(x.shape)]
        )
        for name, x in arrays.items()
    }


def _extracted(processor: Any, wave: np.ndarray, with_mask: bool) -> Arrays:
    found = processor(wave, sampling_rate=processor.sampling_rate, return_attention_mask=with_mask)
    name = processor.model_input_names[0]
    main = {name: np.asarray(found[name], np.float32)}
    return main | {MASK: np.asarray(found[MASK], np.int64)} if with_mask else main
