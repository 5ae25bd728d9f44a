"""A model of two towers, each a graph that is called once.

Its outputs have a row for each image: the image's vector, the vector of one text, and the image's
logits for all the candidates. So each tower is judged alone, and the two together.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.core.fingerprint import code_digest
from pipeline.core.generation import GenerationOptions
from pipeline.core.synthetic import synthetic_inputs
from pipeline.data.batches import Data
from pipeline.data.options import DataOptions
from pipeline.data.store import Store, write_batches
from pipeline.evaluate.latency import Latency, time_models
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.options import LatencyOptions
from pipeline.evaluate.outputs import session_outputs
from pipeline.evaluate.runners.base import Runner
from pipeline.evaluate.runners.batches import find_batching
from pipeline.evaluate.runners.two_towers.texts import CANDIDATES, TEXTS, TextMaker, with_classes
from pipeline.models.spec import ModelSpec
from pipeline.sessions import Settings
from pipeline_runtime.batching import LOGITS, MASK, Arrays, Batch, Batching, batch_size, first
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.matching import IMAGE_GRAPH, IMAGE_VECTOR, TEXT_GRAPH, TEXT_VECTOR
from pipeline_runtime.signature import Signature

if TYPE_CHECKING:
    from pipeline.data.preprocessing.prepare import Prepared

_TIMED_TOKENS = 16


class TwoTowers(Runner):
    takes_one_call = False
    times_batches = True
    kind = "a model of two towers"

    def __init__(self, model: Signature) -> None:
        assert model.towers
        self.model, self._towers = model, model.towers

    @classmethod
    def configured(
        cls, model: Signature, spec: ModelSpec, options: GenerationOptions, max_length: int | None
    ) -> Signature:
        if not model.towers:
            raise PipelineError(
                f"model: the task {model.task!r} takes a transformers model such as CLIP or "
                "SigLIP: its hub id, its folder or the module"
            )
        if (max_length or 0) > model.towers.longest_text:
            raise PipelineError(
                f"data.max_length: the model takes at most {model.longest_text} tokens"
            )
        return super().configured(model, spec, options, max_length)

    def with_data(
        self,
        spec: ModelSpec,
        calibration: "Prepared | None",
        evaluation: "Prepared",
        options: DataOptions,
        cache: Cache,
    ) -> "tuple[Signature, Prepared | None, Prepared]":
        maker = TextMaker(spec, self.model, options, cache)
        data = maker.for_evaluation(evaluation)
        is_plain = evaluation.data is evaluation.samples
        samples = data if is_plain else replace(evaluation.samples, beside=data.beside)
        evaluation = replace(evaluation, data=data, samples=samples)
        if calibration:
            calibration = replace(calibration, data=maker.for_calibration(calibration))
        return with_classes(self.model, evaluation, options), calibration, evaluation

    @property
    def graphs(self) -> Sequence[str]:
        return IMAGE_GRAPH, TEXT_GRAPH

    def takes_samples(self, graph: str) -> bool:
        return graph == IMAGE_GRAPH

    def calibration(self, export: Artifact, samples: Data, cache: Cache) -> Data:
        is_images = self.takes_samples(export.graph)
        return replace(samples, beside={}) if is_images else samples.beside[TEXTS]

    def outputs(
        self, artifact: Artifact, scorer: Scorer, settings: Settings, cache: Cache
    ) -> Store:
        alone = Scorer(self.model.image_tower, replace(scorer.data, beside={}))
        images = session_outputs(artifact, alone, settings, cache)
        of_texts = partial(session_outputs, replace(artifact, graph=TEXT_GRAPH))
        texts, candidates = (
            of_texts(Scorer(self.model.text_tower, scorer.data.beside[name]), settings, cache)
            for name in (TEXTS, CANDIDATES)
        )

        def batches() -> Iterator[Batch]:
            columns = np.array([*_rows(candidates)], np.float64)
            partners = _rows(texts)
            for batch in images:
                vectors = first(batch.arrays)
                arrays = {
                    IMAGE_VECTOR: vectors,
                    TEXT_VECTOR: np.array([*islice(partners, len(vectors))]),
                    LOGITS: self._towers.matching.logits(vectors, columns),
                }
                yield Batch(arrays, batch.labels)

        def build(folder: Path) -> None:
            write_batches(folder, batches())

        parts = [store.fingerprint for store in (images, texts, candidates)]
        key = [parts, self._towers.matching.model_dump(), code_digest()]
        return Store(cache.entry("outputs", key, build, quiet=True))

    def time(
        self,
        models: Mapping[Artifact, Settings],
        batches: Sequence[Sequence[Arrays]],
        options: LatencyOptions,
        unprofiled: Collection[Artifact],
    ) -> dict[Artifact, list[Latency]]:
        """Time the image tower at each batch size, and then the text tower."""
        texts = [[self.some_texts(batch_size(sized[0]))] for sized in batches]
        found: dict[Artifact, list[Latency]] = {artifact: [] for artifact in models}
        for graph, fed in zip(self.graphs, (batches, texts), strict=True):
            towers = {replace(artifact, graph=graph): x for artifact, x in models.items()}
            timed = time_models(towers, fed, options, unprofiled).values()
            for timings, own in zip(found.values(), timed, strict=True):
                timings += [timing.model_copy(update={"graph": graph}) for timing in own]
        return found

    def some_texts(self, count: int) -> Arrays:
        """Make up a batch of texts of a caption's usual length, unless the length is fixed."""
        tower, length = self.model.text_tower, min(_TIMED_TOKENS, self._towers.longest_text)
        texts = synthetic_inputs(tower.inputs, dict.fromkeys(tower.names, (length,)), count)
        return {name: np.ones_like(x) if name == MASK else x for name, x in texts.items()}

    def batching(
        self, final: Artifact, samples: Data, settings: Settings, cache: Cache
    ) -> Batching:
        if find_batching(final, self.model.image_tower, samples, settings, cache) == "alone":
            return "alone"
        texts = replace(final, graph=TEXT_GRAPH)
        return find_batching(texts, self.model.text_tower, samples.beside[TEXTS], settings, cache)


def _rows(outputs: Store) -> Iterator[np.ndarray]:
    return (row for batch in outputs for row in first(batch.arrays))
