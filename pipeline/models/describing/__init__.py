"""A model's preprocessing as data, so that a run and its bundle need no library for it.

Every description is checked against the library's own processor. Where one fails, the run and the
bundle both use that processor instead.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pipeline.models.describing.audio import audio_spec
from pipeline.models.describing.tokenizer import TOKENIZER_FILE, bare, described_tokenizer
from pipeline.models.tokenizer_files import CORE_FILE
from pipeline_runtime.preprocessing.images import ImageSteps
from pipeline_runtime.preprocessing.processors import Processors
from pipeline_runtime.preprocessing.specs import Preprocessing


class Description(BaseModel, frozen=True):
    spec: Preprocessing
    files: dict[str, str] = {}
    """The text of each file that the spec names."""

    def beside(self, files: Mapping[str, str | Path]) -> "Description":
        """Name the model's own ``tokenizer.json`` instead of a copy, if that is the same."""
        if not (tokenizer := self.spec.tokenizer) or not (own := files.get(CORE_FILE)):
            return self
        with suppress(Exception):  # a class may never have read the file
            if (
                bare(own if isinstance(own, str) else own.read_text("utf-8"))
                == self.files[tokenizer.file]
            ):
                update = {"tokenizer": tokenizer.model_copy(update={"file": CORE_FILE})}
                return Description(spec=self.spec.model_copy(update=update))
        return self


UNDESCRIBED = Description(spec=Preprocessing(needs_transformers=True))


def describe(library: Processors, decodes_tokens: bool) -> Description:
    parts: dict[str, Any] = {}
    files = {}
    if library.tokenizer is not None:
        described = described_tokenizer(library.tokenizer, decodes_tokens)
        parts["tokenizer"], files[TOKENIZER_FILE] = described or (None, "")
    if library.audio:
        parts["audio"] = audio_spec(library.audio)
    if library.images:
        parts["images"] = library.images.spec if isinstance(library.images, ImageSteps) else None
    if None in parts.values():
        return UNDESCRIBED
    return Description(spec=Preprocessing(**parts), files=files)
