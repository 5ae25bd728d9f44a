"""A language model's decoding, beside onnxruntime-genai's."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from pipeline_runtime.errors import summary
from pipeline_runtime.generation.generator import Generator
from pipeline_runtime.manifest import Bundle
from pipeline_runtime.sessions.settings import SessionSettings

# The untimed tokens leave room for a capture. All fit in a cache of 256, which both sides have.
PROMPT, _UNTIMED, _TIMED = 128, 8, 96


def _seconds_a_token(tokens: Iterator[object]) -> float:
    for count in (_UNTIMED, _TIMED):
        started = time.perf_counter()
        for _ in range(count):
            next(tokens)
    return (time.perf_counter() - started) / _TIMED


def _ours(generator: Generator, prompt: np.ndarray) -> float:
    draft = generator.draft({"input_ids": prompt[np.newaxis]})
    return _seconds_a_token(generator.steps(draft, shows_logits=False))


@cache
def _peer(folder: Path, model: Path, device: str, has_graph: bool) -> Any:
    from benchmarks.generation.language import Peer

    ort.preload_dlls()
    option = f"enable_cuda_graph={str(has_graph).lower()}"
    return Peer(folder / f"genai-{has_graph}", str(model), "int4", option, provider=device)


def _theirs(prompt: np.ndarray, **which: Any) -> float:
    return _seconds_a_token(_peer(**which).tokens(prompt))


def time_decoding(
    bundle: Bundle, settings: SessionSettings, model: Path, prompts: np.ndarray, work: Path
) -> list[np.ndarray | str]:
    """Return the seconds a token for each prompt but the first, or why there are none.

    The order is that of ``Results.add_speed``. onnxruntime-genai brings its own copy of the
    runtime, and two copies cannot share the CUDA provider, so it runs in processes of its own.
    """
    rules = bundle.manifest.signature.generation
    assert rules
    lengths = {"max_length": None, "max_new_tokens": _UNTIMED + _TIMED}
    endless = rules.model_copy(update={"eos_token_id": (), **lengths})
    plain = settings.model_copy(update={"cuda_graphs": 0})
    generators = [Generator(bundle.graphs, endless, own) for own in (settings, plain)]
    with ExitStack() as stack:

        def peer(has_graph: bool) -> Callable[[np.ndarray], float]:
            pool = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            which = {"folder": work, "model": model, "device": settings.backend.device}
            return lambda x: pool.submit(_theirs, x, has_graph=has_graph, **which).result()

        timers = [peer(False), peer(True)]
        timers += [partial(_ours, own) for own in generators]
        found: dict[int, np.ndarray | str] = {}
        try:
            timers[1](prompts[0])
        except Exception as error:
            found[1] = f"refused: {summary(error)}"
        places = [at for at in range(len(timers)) if at not in found]
        turns = np.array([[timers[at](x) for at in places] for x in prompts])
    found |= dict(zip(places, turns[1:].T, strict=True))
    if not ((replays := generators[0].sessions[-1].replays) and replays.kept):
        found[3] = "has none"
    return [found[at] for at in sorted(found)]
