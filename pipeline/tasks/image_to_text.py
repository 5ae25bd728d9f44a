"""The text of an image, written by an encoder of images and a decoder, such as TrOCR."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.labels.matching import tidied
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.hooks.registry import Registry
from pipeline.modalities.image import Images
from pipeline.tasks.base import label_column
from pipeline.tasks.generative import GenerativeTask, choices_in, texts_in, without_logits
from pipeline.tasks.scores import Case, Scores, Statistic, objects
from pipeline.tasks.transcripts import (
    CER,
    MOSTLY_WRONG,
    WER,
    ErrorRateTask,
    edit_counts,
    error_rate,
)
from pipeline_runtime.batching import Batch
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.base import Setting
from pipeline_runtime.modalities.columns import CAPTION_COLUMNS, find_column
from pipeline_runtime.signature import Signature

CASED_CER = CER.model_copy(update={"name": "cased_cer", "title": "Cased CER"})


def error_rates(said: Sequence[str], meant: Sequence[str]) -> dict[str, Statistic]:
    """Score tidied texts. Punctuation counts, and letter case only in ``cased_cer``.

    Many models write nothing but capitals, and the errors of case would hide all their others.
    """
    lower = [[text.lower() for text in texts] for texts in (said, meant)]
    words = ([text.split() for text in texts] for texts in lower)
    pairs = {CER.name: lower, CASED_CER.name: (said, meant), WER.name: words}
    return {name: error_rate(edit_counts(*both)) for name, both in pairs.items()}


def _text_in(cell: Any) -> str | None:
    """Return a cell's text, or the first of several. An empty text says that the image has none."""
    value = cell.tolist() if isinstance(cell, np.ndarray) else cell
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, str) else None


@Registry.register_task("image-to-text")
class ImageToText(GenerativeTask, ErrorRateTask):
    aliases = ("ocr",)
    modality = Images()
    metrics = (CER, CASED_CER, WER)
    label_rule = LabelRule("a text", lambda label, *_: isinstance(label, str))
    hub_task = "image-to-text"
    image_data = "a folder of images, with file_name and text in a metadata.csv"
    # An image has hundreds of tokens.
    usual_sizes: Mapping[str, int] = {"calibration": 32}
    optimum = "ORTModelForVision2Seq", "logits"

    def fits_config(self, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "vision-encoder-decoder"

    def fits_folder(self, folder: Path, config: Mapping[str, Any]) -> bool:
        return self.fits_config(config)

    def do_without(self, module: Any, absent: set[str]) -> set[str]:
        if unused := {key for key in absent if key.startswith("encoder.pooler.")}:
            module.encoder.pooler = None
        return unused

    def source(self, found: Any, ignored: set[Path]) -> Any:
        if (table := Path(found.name)).suffix.lower() in (".csv", ".jsonl") and table.is_file():
            raise PipelineError(f"data.source: name the folder of the images, and not {table.name}")
        return found.captioned or found

    def label_in(self, row: Mapping[str, Any], model: Signature) -> Any:
        return _text_in(row.get(find_column(row, CAPTION_COLUMNS) or ""))

    def pre_process(self, rows: Any, processor: Any, setting: Setting) -> Iterator[Any]:
        if not isinstance(rows[0], Mapping):
            yield from self.modality.samples(rows, processor, setting)
            return
        # Unlike a text, a number would be a class.
        column = label_column(rows, setting, CAPTION_COLUMNS, lambda x: _text_in(x) is not None)
        for row in rows:
            ((inputs, _),) = self.modality.samples([row], processor, setting)
            yield inputs, _text_in(row[column]) if column else None

    def score(self, batches: Iterable[Batch], model: Signature) -> Scores:
        light = without_logits(batches)
        pairs = enumerate(texts_in(light))
        cases = [Case((i,), tidied(text), label and tidied(label)) for i, (text, label) in pairs]
        known = [(case.prediction, case.label) for case in cases if case.label is not None]
        if not any(label for _, label in known):
            unlabelled = [Case(case.samples, case.prediction) for case in cases]
            return Scores(choices_in(light), cases=unlabelled)
        said, meant = zip(*known, strict=True)
        statistics, labelled = error_rates(said, meant), (objects(said), objects(meant))
        doubt = _doubt(statistics[CER.name], said, meant)
        return Scores(choices_in(light), statistics, labelled, cases, doubt=doubt)


def _doubt(own: Statistic, said: Sequence[str], meant: Sequence[str]) -> str | None:
    """Say why the texts cannot pass a model, if they are little nearer than other images' are."""
    other = error_rates([said[-1], *said[:-1]], meant)[CER.name]
    rate, unrelated = (x.function(x.table) for x in (own, other))
    if rate < MOSTLY_WRONG * min(unrelated, 1):
        return None
    return (
        f"fp32's CER is {rate:.0%}, and {unrelated:.0%} against the texts of other images. Check "
        "that each text is what its image says. For captions, which can be worded in many ways, "
        "set data.labels to 'none'"
    )
