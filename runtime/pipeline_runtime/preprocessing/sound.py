"""Recordings in any usual format, rate and channel count, as the mono waves that models take."""

import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

from pipeline_runtime.errors import PipelineError

SHORTEST_SECONDS = 0.1
_BLOCK = 2**18
_PAUSE_SECONDS = 0.3
_SEGMENT = re.compile(r"(.*)#t=([\d.]+),([\d.]*)", re.DOTALL)
# A table rounds its times, and an MP3's length depends on its decoder.
ROUNDING_SECONDS = 0.1
# Normalized floats reach a few dozen. Past this they are PCM that was never scaled.
_LOUDEST_FLOAT = 256


class _Stream(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Deny seeking: soundfile would seek after each read, which garbles an MP3."""
        return False


@dataclass(frozen=True)
class Recording:
    """A file, or its bytes. It is decoded a block at a time, whenever it is read.

    A path that ends as ``#t=1.5,4`` does stands for that segment of the file, in seconds.
    """

    path: str
    content: bytes | None = field(default=None, repr=False)

    @classmethod
    def of(cls, cell: Any) -> "Recording":
        """Make one from a path, a file's bytes, or a dict of ``array`` and ``sampling_rate``."""
        if isinstance(cell, cls):
            return cell
        if isinstance(cell, str | PathLike):
            return cls(os.path.expanduser(cell))  # noqa: PTH111
        cell = {"bytes": cell} if isinstance(cell, bytes) else cell
        if isinstance(cell, Mapping) and cell.keys() >= {"array", "sampling_rate"}:
            wave = as_floats(np.asarray(cell["array"]))
            # There are fewer channels than samples, whichever comes first.
            wave = wave.mean(axis=int(np.argmin(wave.shape))) if wave.ndim == 2 else wave
            file, rate = io.BytesIO(), int(cell["sampling_rate"])
            soundfile.write(file, wave, rate, "FLOAT", format="AU")
            return cls(cell.get("path") or "", file.getvalue())
        if isinstance(cell, Mapping) and (cell.get("bytes") or cell.get("path")):
            return cls(cell.get("path") or "", cell.get("bytes"))
        raise PipelineError(
            "expected the path of an audio file, or a dict with 'array' and 'sampling_rate', "
            f"not {cell!r:.60}"
        )

    def __fspath__(self) -> str:
        return self._segment[0]

    @property
    def _segment(self) -> tuple[str, float, float | None]:
        """The file's own path, and the start and the end in seconds."""
        if self.content is not None or not (found := _SEGMENT.fullmatch(self.path)):
            return self.path, 0, None
        return found[1], float(found[2]), float(found[3]) if found[3] else None

    def __str__(self) -> str:
        return self.path or "<bytes>"

    def _open(self) -> io.BufferedIOBase:
        return Path(self).open("rb") if self.content is None else io.BytesIO(self.content)

    @property
    def digest(self) -> str:
        if self._segment[0] != self.path:
            return hashlib.sha256(b"".join(map(bytes, self.blocks()))).hexdigest()
        try:
            with self._open() as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise self._fault(error.strerror) from error

    def _fault(self, cause: str | None) -> PipelineError:
        return PipelineError(f"cannot read the recording {self}: {str(cause).rstrip('.')}")

    def blocks(self, rate: int | None = None) -> Iterator[np.ndarray]:
        """Yield the mono wave in blocks, at this sampling rate or else at its own."""
        count = 0
        try:
            with self._open() as file, _Stream(file) as sound:
                own = sound.samplerate
                resampler = soxr.ResampleStream(own, rate, 1) if rate and rate != own else None
                for block in self._mono_blocks(sound):
                    if not np.isfinite(block).all():
                        raise self._fault("it holds NaN or infinity")
                    count += len(block)
                    yield resampler.resample_chunk(block) if resampler else block
        except (OSError, soundfile.LibsndfileError) as error:
            cause = error.strerror if isinstance(error, OSError) else error.error_string
            raise self._fault(cause) from error
        if count < SHORTEST_SECONDS * own:
            length = f"lasts {count / own:.2g} s, less than {SHORTEST_SECONDS} s"
            raise self._fault(f"it {length if count else 'is empty'}")
        if resampler:
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)

    def _mono_blocks(self, sound: _Stream) -> Iterator[np.ndarray]:
        _, start, end = self._segment
        seconds, left = sound.frames / sound.samplerate, np.inf
        if max(start, end or 0) > seconds + ROUNDING_SECONDS:
            raise self._fault(f"it lasts only {seconds:.2f} s. A segment's times are in seconds")
        if start:
            soundfile.SoundFile.seek(sound, round(start * sound.samplerate))
        if end is not None:
            left = round(end * sound.samplerate) - round(start * sound.samplerate)
        while left > 0 and len(block := sound.read(int(min(left, _BLOCK)), "float32", True)):
            left -= len(block)
            yield block.mean(axis=1)

    def wave(self, rate: int) -> np.ndarray:
        return np.concatenate([*self.blocks(rate)])

    def pieces(self, rate: int, longest: int) -> Iterator[np.ndarray]:
        """Yield the wave in pieces of at most ``longest`` samples, cut in its pauses."""
        rest = np.empty(0, np.float32)
        for block in self.blocks(rate):
            rest = np.concatenate([rest, block])
            while len(rest) > longest:
                piece, rest = np.split(rest, [_pause(rest[:longest], int(_PAUSE_SECONDS * rate))])
                yield piece
        yield rest


def segment_path(file: Path, start: float, end: float | None) -> str:
    """Return the path under which a ``Recording`` is a segment of the file."""
    return f"{file}#t={start:.6f},{'' if end is None else format(end, '.6f')}"


def as_floats(wave: np.ndarray) -> np.ndarray:
    """Scale the samples of any PCM format to floats from -1 to 1."""
    kind, bits = wave.dtype.kind, 8 * wave.dtype.itemsize
    if kind not in "iuf":
        raise PipelineError(f"expected a recording's samples as numbers, not as {wave.dtype}")
    if kind == "u" or (kind == "i" and bits <= 16):
        return (wave / 2 ** (bits - 1) - (kind == "u")).astype(np.float32)
    peak = np.abs(wave.astype(np.float64)).max(initial=0)
    is_pcm = kind == "i" or peak > _LOUDEST_FLOAT or (peak > 1 and not (wave % 1).any())
    if not (is_pcm and np.isfinite(peak)):
        return wave.astype(np.float32)
    # A wider type may hold narrower samples, as a list does. SciPy shifts 24 bits to the top.
    is_shifted = kind == "i" and not (wave % 256).any()
    scales = (2**31,) if is_shifted and bits == 32 else (2**15, 2**23, 2**31)
    if not (scale := next((scale for scale in scales if peak <= scale), None)):
        raise PipelineError(f"a recording's samples reach {peak:g}. Scale them to -1 to 1")
    return (wave / scale).astype(np.float32)


def _pause(wave: np.ndarray, width: int) -> int:
    """Return the middle of the quietest stretch in the wave's second half."""
    start, width = len(wave) // 2, min(width, len(wave) // 4)
    energy = np.cumsum(np.square(wave[start:], dtype=np.float64))
    return start + int((energy[width:] - energy[:-width]).argmin()) + width // 2
