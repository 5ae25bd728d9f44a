"""How the images and recordings in a table's rows are checked and decoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import datasets
import pyarrow as pa
from PIL import Image

from pipeline_runtime.errors import PipelineError, summary
from pipeline_runtime.preprocessing.depth import is_deep, note_white
from pipeline_runtime.preprocessing.pixels import plain_colours, scaling
from pipeline_runtime.preprocessing.sound import Recording


class _Named(datasets.Image):
    """Keeps the file's name, which is lost when an image is embedded, turned or converted."""

    def decode_example(self, value: Any, token_per_repo_id: Any = None) -> Any:
        if not isinstance(value, dict):
            return value
        image: Any = super().decode_example(value, token_per_repo_id)
        note_white(image, value["bytes"] or value["path"])
        image = scaling(self._converted(image))
        image.filename = value["path"] or ""
        return image

    def _converted(self, image: Image.Image) -> Image.Image:
        return image


class _Plain(_Named):
    def _converted(self, image: Image.Image) -> Image.Image:
        return plain_colours(image)


class _Recordings(datasets.Audio):
    """Replaces the decoder of ``datasets``, which needs FFmpeg and reads a whole file at once."""

    def decode_example(self, value: Any, token_per_repo_id: Any = None) -> Any:
        return Recording.of(value)


@dataclass
class ImageColumns:
    may_skip: bool = False
    is_grey_or_rgb: bool = False
    """Whether the model takes one or three channels."""
    skipped: list[str] = field(default_factory=list)
    deep: str | None = None
    """The first image that is handed on with more than 8 bits."""

    def feature(self, stored: Any) -> Any:
        if isinstance(stored, datasets.Audio) and stored.decode:
            return _Recordings()
        if not isinstance(stored, datasets.Image):
            return stored
        kind = _Plain if self.is_grey_or_rgb else _Named
        return kind(mode=stored.mode, decode=stored.decode)

    def readable(
        self, table: pa.Table, features: Mapping[str, Any], numbers: Sequence[int]
    ) -> list[bool]:
        """Tell for each row whether it can be read.

        Inside a hook it would be too late to skip one.
        """
        for media, check in ((datasets.Image, self._is_readable), (_Recordings, self._is_audible)):
            if columns := [name for name, kind in features.items() if isinstance(kind, media)]:
                rows = zip(numbers, table.select(columns).to_pylist(), strict=True)
                return [check([*filter(None, row.values())], n) for n, row in rows]
        return [True] * len(table)

    def _is_audible(self, cells: list[dict[str, Any]], number: int) -> bool:
        recording = Recording.of(cells[0]) if cells else Recording(f"in row {number}", b"")
        try:
            sum(map(len, recording.blocks()))
        except PipelineError as error:
            if not self.may_skip:
                advice = "Set data.skip_unreadable to leave such files out."
                raise PipelineError(f"data: {error}. {advice}") from error
            self.skipped.append(str(recording))
            return False
        return True

    def _is_readable(self, images: list[dict[str, Any]], number: int) -> bool:
        name = f"in row {number}"
        try:
            if not images:
                raise ValueError("the cell is empty")
            for stored in images:
                name = stored["path"] or f"in row {number}"
                # Pillow refuses too many pixels from the header, before it decodes any.
                image = self.feature(datasets.Image()).decode_example(stored)
                self.deep = self.deep or (name if is_deep(image) else None)
        except Exception as error:
            if not self.may_skip:
                raise PipelineError(
                    f"data: cannot read the image {name}: {summary(error)}. "
                    "Set data.skip_unreadable to leave such images out."
                ) from error
            self.skipped.append(name)
            return False
        return True
