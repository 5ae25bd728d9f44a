"""What the text tower is fed, for calibration and for evaluation.

A few class names cannot show that the tower works on whatever ``predict`` is given. So it also
gets stock texts of all lengths: in evaluation, one for each image.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.cache import Cache
from pipeline.core.fingerprint import code_digest
from pipeline.data.batches import Data
from pipeline.data.options import DataOptions
from pipeline.data.origins import read_origins
from pipeline.data.stock_texts import stock_prompt, stock_text
from pipeline.data.store import Store, write_batches
from pipeline.evaluate.samples import sample_digests
from pipeline.models.spec import ModelSpec
from pipeline.tasks.two_towers.labels import Caption, captions_in, captions_of, words_of
from pipeline_runtime.batching import MASK, Batch
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.modalities.base import Setting, as_inputs
from pipeline_runtime.modalities.text import TextReader, tokenize
from pipeline_runtime.signature import Signature

if TYPE_CHECKING:
    from pipeline.data.preprocessing.prepare import Prepared

TEXTS, CANDIDATES = "texts", "candidates"
"""The names in ``Data.beside``. The candidates are the texts that each image is matched with."""
_STOCK_TO_CALIBRATE, _STOCK_CANDIDATES = 96, 64


def with_classes(model: Signature, part: "Prepared", options: DataOptions) -> Signature:
    """Give the model the recipe's template, and the data's classes in words."""
    assert model.towers
    words = {name: words_of(name, options.label_map) for name in part.class_names.values()}
    for index, label in enumerate(part.data.store.labels):
        if isinstance(label, int) and label >= len(words):
            raise PipelineError(
                f"data: a sample has the label {label}, but the source names {len(words)} classes "
                f"({part.data.name_of(index)})"
            )
    aliases = {name: text for name, text in words.items() if text != name}
    own = {"template": options.label_template, "aliases": aliases}
    towers = model.towers.model_copy(
        update={"matching": model.towers.matching.model_copy(update=own)}
    )
    return model.model_copy(update={"towers": towers, "class_names": (*words.values(),) or None})


@dataclass(frozen=True)
class TextMaker:
    spec: ModelSpec
    model: Signature
    options: DataOptions
    cache: Cache

    def for_calibration(self, part: "Prepared") -> Data:
        """Return the images with their own texts, in turn with stock ones."""
        labels, prompts = part.data.store.labels, self._prompts(part)
        own = [prompts[x] if isinstance(x, int) else next(iter(captions_of(x)), "") for x in labels]

        def texts(has_tokenizer: bool) -> Iterable[Caption]:
            seeds = map(str, range(_STOCK_TO_CALIBRATE * has_tokenizer))
            stock = (stock_text(seed, "calibration") for seed in seeds)
            return filter(None, chain(*zip_longest(stock, dict.fromkeys(own))))

        return replace(part.data, beside={TEXTS: self._data(texts, ["calibration", own])})

    def for_evaluation(self, part: "Prepared") -> Data:
        labels, digests = part.data.store.labels, sample_digests(part.data)
        own: Sequence[Caption] = self._prompts(part) or list(captions_in(labels))
        # Another run pairs its samples with these by their rows, and must draw the same texts.
        rows = {origin.sample: origin.row for origin in read_origins(part.folder)}
        seeds = [rows.get(digest, digest) for digest in digests]

        def candidates(has_tokenizer: bool) -> Iterable[Caption]:
            return own or [stock_prompt(str(n), "evaluation") for n in range(_STOCK_CANDIDATES)]

        def texts(has_tokenizer: bool) -> Iterable[Caption]:
            if has_tokenizer:
                return (stock_text(seed, "evaluation") for seed in seeds)
            return (next(iter(captions_of(label)), "") for label in labels)

        beside = {
            CANDIDATES: self._data(candidates, [CANDIDATES, own], part.data.group),
            TEXTS: self._data(texts, [TEXTS, seeds, labels], part.data.group),
        }
        return replace(part.data, beside=beside)

    def _prompts(self, part: "Prepared") -> Sequence[str]:
        model = with_classes(self.model, part, self.options)
        assert model.towers
        return [*map(model.towers.matching.text_of, part.class_names.values())]

    def _data(self, texts: Callable[[bool], Iterable[Caption]], key: Any, group: int = 1) -> Data:
        """Tokenize the texts, cached so that a repeated run loads no tokenizer."""
        tower, options = self.model.text_tower, self.options

        def build(folder: Path) -> None:
            tokenizer = self.spec.processors(self.model, self.cache).tokenizer
            write_batches(folder, self._samples(texts(tokenizer is not None), tokenizer))

        settings = [
            tower.model_dump(),
            self.model.longest_text,
            options.max_length,
            options.prompts,
        ]
        key = [
            key,
            settings,
            self.spec.preprocessing_fingerprint,
            code_digest("timm", "tokenizers"),
        ]
        store = Store(self.cache.entry("texts", key, build, quiet=True))
        return Data(store, group, tower.padding, "the texts")

    def _samples(self, texts: Iterable[Caption], tokenizer: Any) -> Iterator[Batch]:
        tower = self.model.text_tower
        setting = Setting(tower, self.options, TextReader())
        for text in texts:
            if isinstance(text, str) and tokenizer is None:
                raise PipelineError(
                    f"model: {self.spec.name} has no tokenizer, so its text tower cannot be "
                    "judged. Save one in the folder that it is loaded from, or pass data with "
                    "the input_ids of each image's caption."
                )
            if isinstance(text, str):
                inputs = tokenize(tokenizer, setting, text)
            else:
                inputs = _padded(text, tower, tokenizer)
            yield Batch(as_inputs(inputs, tower, False), [None])


def _padded(tokens: Sequence[Any], tower: Signature, tokenizer: Any) -> dict[str, np.ndarray]:
    """Give a loader's tokens the padding that the tower takes, whatever their batch had."""
    spec, ids = tower.inputs[0], np.array(tokens)
    real = np.flatnonzero(ids != spec.padding).max(initial=0) + 1
    # Where the token that pads may also be the one that ends a text, the first stays.
    may_end = tokenizer is None or tokenizer.eos_token_id == spec.padding
    ids = ids[: real + may_end]
    room = max(length - len(ids), 0) if isinstance(length := spec.shape[-1], int) else 0
    padded = np.pad(ids, (0, room), constant_values=spec.padding)
    return {spec.name: padded, MASK: np.arange(len(padded)) < len(ids)}
