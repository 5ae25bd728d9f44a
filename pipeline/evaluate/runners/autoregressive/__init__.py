"""A model that generates: a decoder with a cache, and perhaps an encoder before it."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.core.generation import GenerationOptions
from pipeline.core.needs import Needs
from pipeline.core.paging import is_large
from pipeline.core.progress import track
from pipeline.data.batches import Data
from pipeline.data.store import Store, write_batches
from pipeline.evaluate.latency import Latency
from pipeline.evaluate.metrics import Scorer
from pipeline.evaluate.options import LatencyOptions
from pipeline.evaluate.runners.autoregressive.batches import find_batching
from pipeline.evaluate.runners.autoregressive.latency import time_generation
from pipeline.evaluate.runners.autoregressive.lengths import compare_lengths
from pipeline.evaluate.runners.autoregressive.needs import needs_of
from pipeline.evaluate.runners.autoregressive.stepping import (
    decoder_inputs,
    generated_outputs,
    generator_of,
    samples_of,
)
from pipeline.evaluate.runners.base import LengthError, Runner
from pipeline.modalities.text import TOKENIZER_FILES
from pipeline.models.configs import read_config
from pipeline.models.generation import generation_of
from pipeline.models.spec import ModelSpec
from pipeline.sessions import Settings
from pipeline_runtime.batching import Arrays, Batch, Batching
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.rules import ENCODER
from pipeline_runtime.sessions.availability import require_cache
from pipeline_runtime.signature import Signature


class Autoregressive(Runner):
    takes_one_call = False
    kind = "a model that generates"

    def __init__(self, model: Signature) -> None:
        assert model.generation
        self.model, self._rules = model, model.generation

    @classmethod
    def configured(
        cls, model: Signature, spec: ModelSpec, options: GenerationOptions, max_length: int | None
    ) -> Signature:
        if not spec.loads_anew:
            raise PipelineError(
                f"model: the task {model.task!r} takes a hub id, or a folder that "
                "save_pretrained wrote"
            )
        rules = generation_of(spec, options, max_length)
        if rules.start and not any(file.name in TOKENIZER_FILES for file in spec.companion_files):
            raise PipelineError(
                f"model: {spec.name} has no tokenizer files, so what it writes cannot be read. "
                "Save the model and its processor in one folder, and load it from there."
            )
        return model.model_copy(update={"generation": rules})

    @property
    def graphs(self) -> Sequence[str]:
        return self._rules.graphs

    @property
    def digested_graphs(self) -> Sequence[str]:
        # Stored baselines of an encoder-decoder hold only its encoder's layers.
        return self.graphs[:1]

    def takes_samples(self, graph: str) -> bool:
        return graph == ENCODER

    def calibration(self, export: Artifact, samples: Data, cache: Cache) -> Data:
        if self.takes_samples(export.graph):
            return samples

        def build(folder: Path) -> None:
            generator = generator_of(export, self._rules, Settings.suiting())
            batches = track(samples, "Generating for calibration", samples.batch_count)
            each = (sample for batch in batches for sample in samples_of(batch.arrays))
            write_batches(folder, (Batch(decoder_inputs(generator, x), [None]) for x in each))

        key = [export.key, samples.fingerprint, self._rules.model_dump()]
        return Data(Store(cache.entry("steps", key, build)), maker=samples.maker)

    def needs(self, spec: ModelSpec) -> Needs | None:
        if not is_large(size := spec.float32_bytes):
            return None
        (config,) = (read_config(x) for x in spec.companion_files if x.name == "config.json")
        return needs_of(size, config, self._rules.positions or 0)

    def require(self, settings: Settings) -> None:
        require_cache(settings.with_backend)

    def outputs(
        self, artifact: Artifact, scorer: Scorer, settings: Settings, cache: Cache
    ) -> Store:
        return generated_outputs(artifact, scorer, settings, cache)

    def long_places(
        self, scorer: Scorer, export: Artifact, final: Artifact, settings: Settings, cache: Cache
    ) -> list[LengthError]:
        return compare_lengths(scorer, export, final, settings, cache)

    def time(
        self,
        models: Mapping[Artifact, Settings],
        batches: Sequence[Sequence[Arrays]],
        options: LatencyOptions,
        unprofiled: Collection[Artifact],
    ) -> dict[Artifact, list[Latency]]:
        return time_generation(models, self._rules, batches[0], options)

    def batching(
        self, final: Artifact, samples: Data, settings: Settings, cache: Cache
    ) -> Batching:
        # An encoder-decoder was judged on the very texts that it writes alone.
        return "alone" if self._rules.start else find_batching(final, settings, cache)
