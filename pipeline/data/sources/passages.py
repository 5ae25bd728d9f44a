"""Plain text files, cut into passages for a language model to read."""

import re
from collections.abc import Sequence
from pathlib import Path

import datasets

from pipeline.data.sources.splits import DatasetSplit
from pipeline_runtime.errors import PipelineError, failing_as
from pipeline_runtime.signature import Signature

# More than most tokenizers need, so that a passage fills the model's window.
_CHARACTERS_PER_TOKEN = 5


class PassageSplit(DatasetSplit):
    def __init__(self, files: Sequence[Path], tokens: int | None) -> None:
        self._files, self._tokens = files, tokens

    def fit_to(self, model: Signature, is_for_hook: bool) -> None:
        if not model.passage_length:
            raise PipelineError(
                f"data: {self._files[0]} is plain text, which only a language model reads. Name a "
                "csv, tsv, json, jsonl, parquet or npz file, or a folder of those or of images."
            )
        size = _CHARACTERS_PER_TOKEN * (self._tokens or model.passage_length)
        # Up to the end of a word, unless the script has no spaces.
        passage = re.compile(rf"\S.{{{size // 2},{size}}}(?=\s|\Z)|\S.{{0,{size}}}", re.DOTALL)
        texts = [text.rstrip() for file in self._files for text in passage.findall(_read(file))]
        super().__init__(datasets.Dataset.from_dict({"text": texts}))


def _read(file: Path) -> str:
    with failing_as(f"data: {file} is not UTF-8 text; save it as UTF-8", UnicodeDecodeError):
        return file.read_text("utf-8-sig")
