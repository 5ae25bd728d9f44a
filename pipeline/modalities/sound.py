"""Recordings in any usual format, rate and channel count, as the mono waves that models take."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

from pipeline.core.errors import PipelineError

SHORTEST_SECONDS = 0.1
_BLOCK = 2**18
_PAUSE_SECONDS = 0.3


class _Stream(soundfile.SoundFile):
    def seekable(self) -> bool:
        """soundfile would seek after each read, which garbles the next frames of an MP3."""
        return False


@dataclass(frozen=True)
class Recording:
    """A file, or its bytes. It is decoded a block at a time, whenever it is read."""

    path: str
    content: bytes | None = field(default=None, repr=False)

    @classmethod
    def of(cls, cell: Any) -> "Recording":
        """From a path, a file's bytes, or a dict with ``array`` and ``sampling_rate``."""
        if isinstance(cell, cls):
            return cell
        if isinstance(cell, str | PathLike):
            return cls(fspath(cell))
        cell = {"bytes": cell} if isinstance(cell, bytes) else cell
        if isinstance(cell, Mapping) and cell.keys() >= {"array", "sampling_rate"}:
            wave = np.asarray(cell["array"], np.float32)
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
        return self.path

    def __str__(self) -> str:
        return self.path or "<bytes>"

    def _open(self) -> io.BufferedIOBase:
        return Path(self.path).open("rb") if self.content is None else io.BytesIO(self.content)

    @property
    def digest(self) -> str:
        try:
            with self._open() as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise self._fault(error.strerror) from error

    def _fault(self, cause: str | None) -> PipelineError:
        return PipelineError(f"cannot read the recording {self}: {str(cause).rstrip('.')}")

    def blocks(self, rate: int | None = None) -> Iterator[np.ndarray]:
        """The mean of its channels, at this rate or else its own."""
        count = 0
        try:
            with self._open() as file, _Stream(file) as sound:
                own = sound.samplerate
                resampler = soxr.ResampleStream(own, rate, 1) if rate and rate != own else None
                while len(block := sound.read(_BLOCK, "float32", always_2d=True).mean(axis=1)):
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
            yield resampler.resample_chunk(block, last=True)

    def wave(self, rate: int) -> np.ndarray:
        return np.concatenate([*self.blocks(rate)])

    def pieces(self, rate: int, longest: int) -> Iterator[np.ndarray]:
        """Whole if it has at most ``longest`` samples, and otherwise cut in its pauses."""
        rest = np.empty(0, np.float32)
        for block in self.blocks(rate):
            rest = np.concatenate([rest, block])
            while len(rest) > longest:
                piece, rest = np.split(rest, [_pause(rest[:longest], int(_PAUSE_SECONDS * rate))])
                yield piece
        yield rest


def _pause(wave: np.ndarray, width: int) -> int:
    """The middle of the quietest stretch in the second half."""
    start, width = len(wave) // 2, min(width, len(wave) // 4)
    energy = np.cumsum(np.square(wave[start:], dtype=np.float64))
    return start + int((energy[width:] - energy[:-width]).argmin()) + width // 2
