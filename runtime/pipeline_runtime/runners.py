"""The ways in which a model's graphs are run on a batch of samples."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from threading import Lock, current_thread, main_thread
from typing import Any, Protocol
from zlib import crc32

import numpy as np

from pipeline_runtime.batching import (
    MASK,
    Arrays,
    Batch,
    batch_size,
    join,
    repeat_to,
    sample_at,
    unpadded,
)
from pipeline_runtime.buckets import with_bucket_length, with_bucket_size
from pipeline_runtime.errors import PipelineError, suggestion
from pipeline_runtime.generation.generator import Generator
from pipeline_runtime.generation.options import CallOptions
from pipeline_runtime.generation.rules import MAIN_GRAPH, NO_TOKEN
from pipeline_runtime.generation.text import Decode
from pipeline_runtime.generation.together import generate_together
from pipeline_runtime.manifest import Bundle, Manifest
from pipeline_runtime.sessions.session import Session
from pipeline_runtime.sessions.settings import SessionSettings
from pipeline_runtime.signature import Signature


class Runnable(Protocol):
    def run(self, inputs: Arrays) -> Arrays: ...


class Runner:
    """A model as ``predict`` runs it. The defaults are those of one call for each batch."""

    can_stream = False
    batch_size: int | None = None
    """The samples that it would like in one call, if that does not depend on their size."""

    def __init__(self, model: Runnable) -> None:
        self._model = model

    def with_options(self, options: Mapping[str, Any]) -> "Runner":
        """Return the runner for one call of ``predict``."""
        kinds = dict.fromkeys(CallOptions.model_fields, "that generates text")
        kinds |= dict.fromkeys(("labels", "template"), "of two towers")
        for name in options:
            if name not in kinds:
                raise PipelineError(f"there is no option {name!r}. {suggestion(name, kinds)}")
            raise PipelineError(f"{name!r}: only a model {kinds[name]} takes this option")
        return self

    def run(self, inputs: Arrays) -> Arrays:
        return self._model.run(inputs)

    def stream(self, sample: Arrays) -> Iterator[Arrays]:
        """Yield the outputs so far, as they grow."""
        raise PipelineError("stream is for a model that generates text. Call predict.")


class TokenByToken(Runner):
    """Gives the new tokens as its only output. Shorter rows are filled with ``NO_TOKEN``."""

    can_stream = True
    # More prompts in a step gain a CPU little, and each has a cache of its own.
    batch_size = 16

    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    def with_options(self, options: Mapping[str, Any]) -> Runner:
        return TokenByToken(self._generator.with_options(CallOptions.checked(options)))

    def run(self, inputs: Arrays) -> Arrays:
        samples = [unpadded(sample_at(inputs, index)) for index in range(batch_size(inputs))]
        rows = generate_together(self._generator, samples)
        width = max(map(len, rows))
        return {"tokens": np.array([x + [NO_TOKEN] * (width - len(x)) for x in rows], np.int64)}

    def stream(self, sample: Arrays) -> Iterator[Arrays]:
        rows = self._generator.stream(unpadded(sample))
        return ({"tokens": np.array([tokens], np.int64)} for tokens in rows)


class InBuckets:
    """Pads each batch as far as the run found that to change no output, and cuts the outputs."""

    def __init__(self, model: Runnable, manifest: Manifest) -> None:
        self._model, self._signature = model, manifest.signature
        tokenizer = manifest.batching == "padded" and manifest.preprocessing.tokenizer
        limits = (tokenizer.model_max_length, tokenizer.position_limit) if tokenizer else ()
        self._longest = min(filter(None, limits), default=0)
        self._fills_batches = manifest.batching != "alone" and not self._signature.fixed_batch

    def run(self, inputs: Arrays) -> Arrays:
        filled = with_bucket_size(inputs) if self._fills_batches else inputs
        padded = (
            with_bucket_length(filled, self._signature, self._longest) if self._longest else filled
        )
        try:
            outputs = self._model.run(padded)
        except PipelineError:
            # The model may take fewer tokens than its tokenizer says.
            return self._model.run(inputs)
        for name in _per_token(outputs, padded, self._signature) if self._longest else ():
            outputs[name] = outputs[name][:, : inputs[MASK].shape[1]]
        size = batch_size(inputs) if self._fills_batches else None
        return {name: x[:size] if size else x for name, x in outputs.items()}


class OneAtATime(Runner):
    """Lets several threads share a model that has CUDA graphs.

    A graph belongs to the thread that captured it, and no other may use the GPU meanwhile. The
    main thread runs the model itself, which saves a hand-over, and one worker serves all others.
    """

    _lock = Lock()

    def __init__(self, runner: Runner) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self._runner, self._worker = runner, ThreadPoolExecutor(1)
        self.batch_size, self.can_stream = runner.batch_size, runner.can_stream

    def with_options(self, options: Mapping[str, Any]) -> Runner:
        own = copy(self)
        own._runner = self._runner.with_options(options)
        return own

    def run(self, inputs: Arrays) -> Arrays:
        with self._lock:
            if current_thread() is main_thread():
                return self._runner.run(inputs)
            return self._worker.submit(self._runner.run, inputs).result()

    def stream(self, sample: Arrays) -> Iterator[Arrays]:
        steps = self._runner.stream(sample)

        # Any thread may ask for the next piece, so the worker makes them all.
        def step() -> Any:
            with self._lock:
                return self._worker.submit(next, steps, None).result()

        return iter(step, None)


def open_runner(bundle: Bundle, settings: SessionSettings, decode: Decode) -> Runner:
    graphs, rules = bundle.graphs, bundle.manifest.signature.generation
    if rules:
        runner: Runner = TokenByToken(Generator(graphs, rules, settings, decode))
    elif MAIN_GRAPH not in graphs:
        raise PipelineError(f"{bundle.folder} holds no {MAIN_GRAPH}.onnx")
    else:
        session = Session(graphs[MAIN_GRAPH], settings)
        has_buckets = session.replays and session.replays.most > 1
        runner = Runner(InBuckets(session, bundle.manifest) if has_buckets else session)
    return OneAtATime(runner) if settings.cuda_graphs else runner


def run_batch(model: Runnable, batch: Batch, signature: Signature) -> Arrays:
    """Return outputs that can be measured: a text that names no class becomes its checksum."""
    outputs = _filling_the_batch(model, batch.arrays, len(batch.labels), signature)
    return {name: _as_numbers(x, signature.class_names or ()) for name, x in outputs.items()}


def _filling_the_batch(model: Runnable, inputs: Arrays, size: int, signature: Signature) -> Arrays:
    """Repeat samples up to the model's fixed batch size, and drop their outputs again."""
    filled = max(size, signature.fixed_batch or 0)
    outputs = model.run(repeat_to(inputs, filled))
    return {name: x[:size] if x.shape[:1] == (filled,) else x for name, x in outputs.items()}


def run_together(model: Runnable, samples: Sequence[Arrays], signature: Signature) -> list[Arrays]:
    """Run samples in one call, padded if need be, and return each one's outputs without padding."""
    arrays = join(samples, signature.padding) if samples[1:] else samples[0]
    outputs, classes = (
        _filling_the_batch(model, arrays, len(samples), signature),
        signature.class_names or (),
    )
    for name, output in outputs.items():
        if output.dtype == object and set(output.flat) <= set(classes):
            outputs[name] = _as_numbers(output, classes)
    if not samples[1:]:
        return [outputs]
    each = [{k: x[index : index + 1] for k, x in outputs.items()} for index in range(len(samples))]
    for name in _per_token(outputs, arrays, signature):
        for own, sample in zip(each, samples, strict=True):
            own[name] = own[name][:, : sample[MASK].shape[1]]
    return each


def _per_token(outputs: Arrays, inputs: Arrays, signature: Signature) -> list[str]:
    """Name the outputs that have a row for each token."""
    # A row of scores may happen to be as long as the texts are.
    free = [x.name for x in signature.outputs if x.shape[1:] and type(x.shape[1]) is str]
    shape = inputs[MASK].shape if MASK in inputs else None
    return [name for name, x in outputs.items() if name in free and x.shape[:2] == shape]


def _as_numbers(output: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Replace each text by the class that it names, or else by its checksum."""
    if output.dtype != object:
        return output
    numbers = [classes.index(x) if x in classes else crc32(x.encode()) for x in output.flat]
    return np.array(numbers, np.int64).reshape(output.shape)
