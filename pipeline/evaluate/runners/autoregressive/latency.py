"""Timing generation: a prompt, and then a fixed number of tokens, wherever the text would end."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from pipeline.core.artifact import Artifact
from pipeline.evaluate.latency import Latency, measure_latency
from pipeline.evaluate.options import LatencyOptions
from pipeline.evaluate.runners.autoregressive.stepping import samples_of
from pipeline.sessions import Settings
from pipeline_runtime.batching import Arrays
from pipeline_runtime.generation.generator import Generator
from pipeline_runtime.generation.options import CallOptions
from pipeline_runtime.generation.rules import Generation

_PROMPT_TOKENS, _NEW_TOKENS = 128, 32


class _Timed:
    """Stands in for a session. Its profile is that of one decoding step."""

    def __init__(self, generator: Generator) -> None:
        # What guesses save depends on the text, and the export cannot make them.
        self._generator = generator.with_options(CallOptions(speculate=False))
        self.is_profiling, decoder = True, generator.sessions[-1]
        self.settings, self.threads = decoder.settings, decoder.threads
        self.metadata = decoder.metadata
        self.splits: list[tuple[float, float]] = []
        """For each call, the seconds to the first token, and those for each later one."""

    def run(self, inputs: Arrays, count: int = 2) -> None:
        started = time.perf_counter()
        generator = self._generator
        steps = (
            generator.beam_steps(inputs)
            if generator.rules.num_beams > 1
            else generator.steps(generator.draft(inputs), shows_logits=False)
        )
        first, *later = [time.perf_counter() for _ in islice(steps, count)]
        self.splits.append((first - started, np.diff([first, *later]).mean() if later else np.nan))

    def calls_to_time(self, batches: Sequence[Arrays]) -> list[Callable[[], object]]:
        return [partial(self.run, inputs, _NEW_TOKENS) for inputs in batches]

    def end_profiling(self) -> list[dict[str, Any]]:
        self.is_profiling = False
        return [session.end_profiling() for session in self._generator.sessions][-1]


def time_generation(
    models: Mapping[Artifact, Settings],
    rules: Generation,
    batches: Sequence[Arrays],
    options: LatencyOptions,
) -> dict[Artifact, list[Latency]]:
    lengths = {"max_length": None, "max_new_tokens": _NEW_TOKENS}
    endless = rules.model_copy(update={"eos_token_id": (), "timestamps": None, **lengths})
    samples = [next(samples_of(batch)) for batch in batches]
    if not rules.start:
        length = min(_PROMPT_TOKENS, (rules.positions or 2 * _PROMPT_TOKENS) // 2)
        samples = [{name: x[:, :length] for name, x in sample.items()} for sample in samples]
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        timed: list[Any] = [
            _Timed(
                Generator(artifact.graphs, endless, settings.with_backend, profile_in=Path(folder))
            )
            for artifact, settings in models.items()
        ]
        found = measure_latency(timed, samples, options)

    def with_splits(latency: Latency, model: _Timed) -> Latency:
        first, later = np.median(model.splits[-latency.runs :], axis=0)
        rate = 1 / later if later > 0 else None
        return latency.model_copy(
            update={"first_token_ms": 1000 * first, "tokens_per_second": rate}
        )

    return {a: [with_splits(x, model)] for a, x, model in zip(models, found, timed, strict=True)}
