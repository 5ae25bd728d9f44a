"""A finished model of two towers. Each runs as a model of its own, opened when first needed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain, groupby
from threading import Lock
from typing import Any

import numpy as np

from pipeline_runtime.adapter import Adapter, Request
from pipeline_runtime.batching import Batch
from pipeline_runtime.errors import PipelineError, listing, noting
from pipeline_runtime.generation.rules import MAIN_GRAPH
from pipeline_runtime.manifest import Bundle
from pipeline_runtime.matching import IMAGE_GRAPH, TEXT_GRAPH, checked_template
from pipeline_runtime.messages import clean_errors
from pipeline_runtime.model import Model
from pipeline_runtime.predictors.chances import sigmoid, softmax
from pipeline_runtime.predictors.embeddings import TextEmbedder
from pipeline_runtime.predictors.results import Ranked
from pipeline_runtime.runners import Runner
from pipeline_runtime.sessions.availability import require_backend
from pipeline_runtime.sessions.settings import SessionSettings
from pipeline_runtime.signature import Signature
from pipeline_runtime.towers.inputs import sorted_out

_KEPT_LABEL_LISTS = 8


class TwoTowerModel(Model):
    def __init__(self, bundle: Bundle, adapter: Adapter, settings: SessionSettings) -> None:
        require_backend(settings)
        assert adapter.signature.towers
        self.adapter, self._settings = adapter, settings
        self.can_stream, self.task = False, adapter.signature.task
        self._bundle, self._matching = bundle, adapter.signature.towers.matching
        # A service gives the same labels with every image.
        self._label_vectors = lru_cache(_KEPT_LABEL_LISTS)(self._embedded)

    @cached_property
    def _text_tower(self) -> Model:
        texts = _TextAdapter(self._bundle, self.adapter)
        return Model(texts.bundle, texts, self._settings)

    @cached_property
    def _image_tower(self) -> Model:
        bundle = _alone(self._bundle, IMAGE_GRAPH, self.adapter.signature.image_tower)
        images = copy(self.adapter)
        images.manifest = bundle.manifest
        return Model(bundle, images, self._settings)

    def _runner_for(self, options: Mapping[str, Any]) -> Runner:
        return self._image_tower._runner_for(options)

    def _results(
        self,
        inputs: Iterable[Any],
        batch_size: int | None,
        prompt: str | None,
        options: Mapping[str, Any],
        start: int = 1,
    ) -> Iterator[tuple[Request, Any]]:
        self._check(inputs, batch_size)
        others = dict(options)
        labels, template = others.pop("labels", None), others.pop("template", None)
        if labels is None and template is not None:
            raise PipelineError("template: it is for labels, and there are none")
        with clean_errors():
            if labels is not None:
                labels = _checked_labels(labels)
                vectors, doubts = self._label_vectors(labels, self._texts_of(labels, template))
            numbered = _with_towers(inputs, labels is not None, start)
            for is_text, run in groupby(numbered, lambda entry: entry[1]):
                tower, head = self._text_tower if is_text else self._image_tower, next(run)
                items = (item for *_, item in chain([head], run))
                for request, vector in tower._results(items, batch_size, prompt, others, head[0]):
                    if labels is None:
                        yield request, vector
                    else:
                        request.doubts += doubts
                        yield request, self._ranked(vector, labels, vectors)

    def _texts_of(self, labels: tuple[str, ...], template: Any) -> tuple[str, ...]:
        try:
            own = {} if template is None else {"template": checked_template(template)}
        except ValueError as error:
            raise PipelineError(f"template: {error}") from None
        return tuple(map(self._matching.model_copy(update=own).text_of, labels))

    def _embedded(
        self, labels: tuple[str, ...], texts: tuple[str, ...]
    ) -> tuple[np.ndarray, list[str]]:
        """Return the vectors of the labels' texts, and any warnings about them."""
        found = [*self._text_tower._results(texts, None, None, {})]
        doubts = [
            f"The label {label!r:.40}: {doubt}"
            for label, (request, _) in zip(labels, found, strict=True)
            for doubt in request.doubts
        ]
        if len(labels) == 1 and self._matching.bias is None:
            doubts.append("A lone label always scores 1. Give others to choose among.")
        return np.array([vector for _, vector in found], np.float64), doubts

    def _ranked(self, image: np.ndarray, labels: tuple[str, ...], texts: np.ndarray) -> Ranked:
        logits = self._matching.logits(image, texts).astype(np.float64)
        chances = softmax(logits) if self._matching.bias is None else sigmoid(logits)
        order = np.argsort(-logits, kind="stable").tolist()
        return [{"label": labels[index], "score": chances.item(index)} for index in order]


class _TextAdapter(Adapter):
    """Prepares the texts, which no hook of the run has seen."""

    def __init__(self, whole: Bundle, images: Adapter) -> None:
        bundle = _alone(whole, TEXT_GRAPH, whole.manifest.signature.text_tower)
        super().__init__(bundle, TextEmbedder())
        self._lock = Lock()
        if whole.manifest.preprocessing.needs_transformers:
            self.processors = images.processors

    def samples(self, request: Request, has_arrays: bool) -> list[Batch]:
        # The tokenizer of transformers cannot serve two threads at once.
        with self._lock:
            return super().samples(request, has_arrays)


def _alone(whole: Bundle, graph: str, signature: Signature) -> Bundle:
    """Return the bundle of one tower, as if that were the whole model."""
    manifest = whole.manifest
    own: dict[str, Any] = {"graphs": {MAIN_GRAPH: manifest.graphs[graph]}, "signature": signature}
    if graph == TEXT_GRAPH:
        data = manifest.data.model_copy(update={"text_columns": None, "image_column": None})
        own |= {"modality": "text", "data": data}
    elif manifest.batching == "padded":
        own["batching"] = "same_shape"
    return replace(whole, manifest=manifest.model_copy(update=own))


def _with_towers(
    inputs: Iterable[Any], has_labels: bool, start: int
) -> Iterator[tuple[int, bool, Any]]:
    """Yield each input's number, whether it is a text, and its content."""
    for number, item in enumerate(inputs, start):
        with noting(Request(number, None, None).name):
            is_text, item = sorted_out(item, has_labels)
        yield number, is_text, item


def _checked_labels(given: Any) -> tuple[str, ...]:
    labels = () if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    if not labels or not all(isinstance(label, str) and label.strip() for label in labels):
        raise PipelineError(f"labels: expected a list of texts, none empty, not {given!r:.80}")
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise PipelineError(f"labels: {listing(repeated)} would share a score. Give each once.")
    return tuple(map(str, labels))
