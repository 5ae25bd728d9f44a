"""The ways in which a model's graphs are run on a batch of samples."""

from collections.abc import Sequence
from typing import Protocol
from zlib import crc32

import numpy as np

from pipeline_runtime.batching import MASK, Arrays, Batch, join, repeat_to, unpadded
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.generator import Generator
from pipeline_runtime.generation.rules import MAIN_GRAPH
from pipeline_runtime.generation.text import Decode
from pipeline_runtime.manifest import Bundle
from pipeline_runtime.sessions.session import Session
from pipeline_runtime.sessions.settings import SessionSettings
from pipeline_runtime.signature import Signature


class Runnable(Protocol):
    def run(self, inputs: Arrays) -> Arrays: ...


class TokenByToken:
    """Generates token by token for one sample, and gives the new tokens as its only output."""

    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    def run(self, inputs: Arrays) -> Arrays:
        return {"tokens": np.array([self._generator.generate(unpadded(inputs))], np.int64)}


def open_runner(bundle: Bundle, settings: SessionSettings, decode: Decode) -> Runnable:
    graphs, rules = bundle.graphs, bundle.manifest.signature.generation
    if bundle.manifest.runner == "autoregressive" and rules:
        return TokenByToken(Generator(graphs, rules, settings, decode))
    if MAIN_GRAPH not in graphs:
        raise PipelineError(f"{bundle.folder} holds no {MAIN_GRAPH}.onnx")
    return Session(graphs[MAIN_GRAPH], settings)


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
    # A row of scores may happen to be as long as the texts are.
    free = [x.name for x in signature.outputs if x.shape[1:] and type(x.shape[1]) is str]
    for name in (x for x in free if MASK in arrays and outputs[x].shape[:2] == arrays[MASK].shape):
        for own, sample in zip(each, samples, strict=True):
            own[name] = own[name][:, : sample[MASK].shape[1]]
    return each


def _as_numbers(output: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Replace each text by the class that it names, or else by its checksum."""
    if output.dtype != object:
        return output
    numbers = [classes.index(x) if x in classes else crc32(x.encode()) for x in output.flat]
    return np.array(numbers, np.int64).reshape(output.shape)
