"""Choosing how many tokens each block keeps, for a given share of the model's work.

Going from ``m`` of the ``N`` tokens to ``k`` in block ``i`` adds a squared error of about
``cᵢ · (g(k) − g(m)) · √(m / k)`` to the outputs, with ``g(k) = (N / k − 1)^1.25``; the root is
there because several small steps lose less than one large one. Error and work are both sums over
neighbouring counts, so dynamic programming finds the least ``error + λ · work``, and bisection
finds the λ that meets the share.
"""

import time
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.core.progress import track
from pipeline.data.batches import Data
from pipeline.graph.files import load_model, tidy
from pipeline.graph.probe import fixed_batch, open_session
from pipeline.passes.optimize.rewrite import Decline
from pipeline.passes.reduce_tokens.encoder import Encoder, find_encoder
from pipeline.passes.reduce_tokens.merging import merge_tokens
from pipeline.sessions import calibrating
from pipeline_runtime.batching import Arrays, batch_size, repeat_to, sample_at
from pipeline_runtime.errors import PipelineError

Schedule = tuple[int, ...]

_ERROR_POWER = 1.25
# ViT-base's log c at some depths, with the first block at 0 and the last at 1.
_DEPTHS, _LOG_SENSITIVITIES = (0, 0.36, 0.82, 1), (0, -3.5, -6.3, -8.3)
# Times in an int8 ViT-base, in units of one block with all its tokens.
_PROJECTIONS, _ATTENTION, _MLP = 0.3, 0.1, 0.6
_MERGE_FIXED, _MERGE_QUADRATIC = 0.02, 0.07
_OUTSIDE_BLOCKS = 0.3

_MOST_COUNTS = 200
_MEASURED_SHARE = 0.5
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 64


def default_schedule(blocks: int, tokens: int, share: float, leading: int = 1) -> Schedule:
    """Return the schedule for a model that is as sensitive as ViT-base at each depth."""
    depths = np.linspace(0, 1, blocks)[:-1]
    sensitivities = np.exp(np.interp(depths, _DEPTHS, _LOG_SENSITIVITIES))
    return _allocate(sensitivities, blocks, tokens, leading, share)


def propose_schedules(
    source: Path, data: Data, shares: Sequence[float], seconds: float = 240
) -> list[Schedule]:
    """Return a schedule for each share, or none if the pass would decline.

    Measuring takes fewer samples where it would otherwise last longer than about ``seconds``.
    """
    model = load_model(source)
    try:
        encoder = find_encoder(model)
    except Decline:
        return []
    sensitivities = _measure(model, encoder, data, seconds)
    sizes = len(encoder.blocks), encoder.tokens, encoder.leading
    return [_allocate(sensitivities, *sizes, share) for share in shares]


def work_share(keep: Sequence[int], tokens: int) -> float:
    """Return the predicted time, merging included, as a share of the time with every token."""
    left = np.minimum.accumulate([tokens, *keep[:-1]]) / tokens
    work = float(_OUTSIDE_BLOCKS + _work(left[:-1], left[1:]).sum())
    return work / (_OUTSIDE_BLOCKS + len(keep) - 1)


def _work(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return one block's work, from the shares of tokens that enter and leave its attention."""
    merging = (after < before) * (_MERGE_FIXED + _MERGE_QUADRATIC * before**2)
    return _PROJECTIONS * before + _ATTENTION * before**2 + _MLP * after + merging


def _allocate(
    sensitivities: np.ndarray, blocks: int, tokens: int, leading: int, share: float
) -> Schedule:
    """Return the schedule of least error within the share, or else the one of least work."""
    if not 0 < share <= 1:
        raise PipelineError(f"reduce_tokens: a share must be above 0 and at most 1, not {share}")
    counts = np.unique(np.linspace(leading + 1, tokens, _MOST_COUNTS).round().astype(int))
    left = counts / tokens
    growth = (1 / left - 1) ** _ERROR_POWER
    # Rows are the count before a block, and columns the count after it.
    error = (growth - growth[:, np.newaxis]) * np.sqrt(left[:, np.newaxis] / left)
    work = _work(left[:, np.newaxis], left)
    work[np.triu_indices(len(counts), 1)] = np.inf

    def cheapest(price: float) -> Schedule:
        totals, origins = np.where(counts == tokens, 0, np.inf), []
        for sensitivity in sensitivities:
            options = totals[:, np.newaxis] + sensitivity * error + price * work
            totals = options.min(axis=0)
            origins.append(options.argmin(axis=0))
        path = [int(totals.argmin())]
        for origin in reversed(origins):
            path.insert(0, origin[path[0]])
        keep = counts[path].tolist()
        return (*keep[1:], *keep[-1:] * (blocks - len(sensitivities)))

    if share == 1:
        return (tokens,) * blocks
    low, high = -30.0, 30.0
    for _ in range(24):
        middle = (low + high) / 2
        fits = work_share(cheapest(np.exp(middle)), tokens) <= share
        low, high = (low, middle) if fits else (middle, high)
    return cheapest(np.exp(high))


def _measure(model: ir.Model, encoder: Encoder, data: Data, seconds: float) -> np.ndarray:
    """Measure ``c`` for each block that can merge, by one merge there, relative to the largest."""
    blocks, tokens = len(encoder.blocks), encoder.tokens
    sites = len(list(takewhile(lambda block: block.stream is not None, encoder.blocks[:-1])))
    deadline = time.monotonic() + seconds / (sites + 1)
    session = open_session(model, [], True, calibrating())
    expected: list[tuple[Arrays, Arrays]] = []
    for inputs in islice(_samples(model, data), _MOST_SAMPLES):
        expected.append((inputs, session.run(inputs)))
        if len(expected) >= _FEWEST_SAMPLES and time.monotonic() > deadline:
            break

    count = max(round(_MEASURED_SHARE * tokens), encoder.leading + 1)
    errors = np.zeros(sites)
    for site in track(range(sites), "Measuring each block's need for tokens", sites):
        trial = model.clone()
        merge_tokens(find_encoder(trial), [tokens] * site + [count] * (blocks - site))
        tidy(trial)
        session = open_session(trial, [], True, calibrating())
        # Averaging the root keeps one erratic sample from speaking for all the others.
        errors[site] = np.mean([_distance(y, session.run(x)) for x, y in expected]) ** 2
    if not np.isfinite(errors).all():
        raise PipelineError("reduce_tokens: the outputs are not finite on the calibration data")
    return np.maximum(errors / errors.max(initial=1e-30), 1e-9)


def _samples(model: ir.Model, data: Data) -> Iterator[Arrays]:
    size = fixed_batch(model) or 1
    for batch in data:
        for index in range(batch_size(batch.arrays)):
            yield repeat_to(sample_at(batch.arrays, index), size)


def _distance(expected: Arrays, actual: Arrays) -> float:
    """Return the sum of the float outputs' errors, each relative to that output's norm."""
    return sum(
        float(np.linalg.norm(actual[name] - array) / (np.linalg.norm(array) + 1e-30))
        for name, array in expected.items()
        if array.dtype.kind == "f"
    )
