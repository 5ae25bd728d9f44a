"""The wave or the spectrogram that a speech model takes, with NumPy alone.

It answers the calls that the tasks make of a transformers feature extractor, under the same names.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pipeline_runtime.batching import MASK, Arrays
from pipeline_runtime.preprocessing.specs import AudioSpec, MelSpec

# Slaney's scale is linear up to 1 kHz, which is 15 mels, and then gains 27 mels for each 6.4 times.
_BEND_HERTZ, _BEND_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27
_HIGHEST_HERTZ = 8000
_DECADES = 8


class AudioFeatures:
    def __init__(self, spec: AudioSpec) -> None:
        self.sampling_rate, self.do_normalize = spec.sampling_rate, spec.do_normalize
        self.return_attention_mask, self._mel = spec.return_attention_mask, spec.mel
        self.model_input_names = ["input_features" if spec.mel else "input_values"]
        if spec.mel:
            self.n_samples, self._filters = spec.mel.window, _filters(spec.mel, spec.sampling_rate)

    def __call__(self, wave: np.ndarray, sampling_rate: int, return_attention_mask: bool) -> Arrays:
        if mel := self._mel:
            main, mask = self._log_mel(wave, mel), np.arange(0, mel.window, mel.hop) < len(wave)
        else:
            main = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7) if self.do_normalize else wave
            mask = np.ones(len(wave), bool)
        return {self.model_input_names[0]: main[np.newaxis], MASK: mask[np.newaxis]}

    def _log_mel(self, wave: np.ndarray, mel: MelSpec) -> np.ndarray:
        # All frames of padding are equal, so a few are computed and the last is repeated.
        length = min(mel.window, len(wave) + 2 * mel.frame)
        padded = np.pad(
            np.pad(wave[:length], (0, max(length - len(wave), 0))), mel.frame // 2, "reflect"
        )
        frames = sliding_window_view(padded, mel.frame)[:: mel.hop][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(mel.frame + 1)[:-1].astype(np.float32))) ** 2
        # Unlike @, this wakes no threads of BLAS, which would spin beside the model's.
        levels = np.log10(np.einsum("bf,tf->bt", self._filters, power).clip(1e-10))
        levels = (levels.clip(levels.max() - _DECADES) + 4) / 4
        return np.pad(levels, [(0, 0), (0, mel.window // mel.hop - levels.shape[1])], "edge")


def _filters(mel: MelSpec, rate: int) -> np.ndarray:
    """Return triangles of equal area that are evenly spaced on the mel scale, one in each row."""
    top = _BEND_MELS + np.log(_HIGHEST_HERTZ / _BEND_HERTZ) / _LOG_STEP
    mels = np.linspace(0, top, mel.bands + 2)
    edges = _BEND_HERTZ * np.where(
        mels < _BEND_MELS, mels / _BEND_MELS, np.exp((mels - _BEND_MELS) * _LOG_STEP)
    )
    hertz = np.fft.rfftfreq(mel.frame, 1 / rate)
    triangles = (
        np.interp(hertz, x, [0, 2 / (x[2] - x[0]), 0]) for x in sliding_window_view(edges, 3)
    )
    return np.array([*triangles], np.float32)
