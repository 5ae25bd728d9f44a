"""Candidates that learn from unlabelled samples: pruned models, and distilled ones."""

import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from pipeline.core.artifact import Artifact
from pipeline.graph.edit import is_op, produced_by
from pipeline.graph.files import load_model
from pipeline.graph.probe import fixed_batch, run_probes
from pipeline.passes.base import Pass
from pipeline.passes.chain import apply_passes
from pipeline.passes.distill import Distill
from pipeline.passes.prune import Prune
from pipeline.passes.prune.layers import find_layers
from pipeline.sessions import session_for
from pipeline.tune.trials import Trial, Trials
from pipeline_runtime.batching import repeat_to

_SHARES = (0.87, 0.76, 0.66, 0.58, 0.5, 0.43, 0.35)
_SAMPLES = (8192, 4096, 2048, 1024)
_TIMED_SAMPLES = 8
# In calls of the fp32 model: the teacher's run, the student's with its gradients, and the checks.
_CALLS_A_SAMPLE = 4
_DISTILLATIONS = 3
# A smaller share takes more rounds.
_NEXT_PRUNING = 1.5
# Distillation on so few samples seldom removes more than half of a loss.
_NEAR = 2.5


def search_pruning(trials: Trials, start: Trial) -> None:
    """Find the least share of the layers that is accurate enough, first without distillation."""
    index, size = start.quantizer[0], _SAMPLES[0]
    if not (start.is_accurate and _has_layers(trials, start.artifacts[index - 1])):
        return
    trials.require_time()
    if not (bench := trials.bench(size)):
        return

    def attempt(share: float, *later: Pass) -> Trial:
        added = Prune(keep=share, samples=size), *later
        name = f"pruned to {share:.0%}" + ", and distilled" * len(later)
        passes = [*start.passes[:index], *added, *start.passes[index:]]
        # Its time has been allowed for, and much of that may be spent already.
        return trials.attempt(name, passes, is_required=True)

    shares, pruning = [*_SHARES], 0.0
    while shares:
        trials.require_time(pruning)
        started = time.monotonic()
        front = [*start.passes[:index], Prune(keep=shares[0], samples=size)]
        if apply_passes(front, bench.context)[-1].result.declined:
            return
        pruning = _NEXT_PRUNING * (time.monotonic() - started)
        if not attempt(shares[0]).is_accurate:
            break
        del shares[0]
    for left in range(_DISTILLATIONS, 0, -1):
        if not (shares and (distill := _affordable(trials, start, left, pruning))):
            return
        middle = (len(shares) - 1) // 2
        is_accurate = attempt(shares[middle], distill).is_accurate
        shares = shares[middle + 1 :] if is_accurate else shares[:middle]


def distill_near_miss(trials: Trials) -> None:
    """Distill the candidate that came nearest to the goals without meeting them.

    One with merged tokens is trained before it is quantized, and int8 convolutions afterwards.
    """
    missed = [x for x in trials.done if 1 < x.risk.budget_fraction <= _NEAR and _place(x)]
    if not missed:
        return
    nearest = min(missed, key=lambda trial: trial.risk.budget_fraction)
    distill, at = _affordable(trials, nearest, 1), _place(nearest)
    if distill and trials.bench(distill.samples):
        passes = [*nearest.passes[:at], distill, *nearest.passes[at:]]
        trials.attempt(f"{nearest.name}, and distilled", passes)


def _has_layers(trials: Trials, parent: Artifact) -> bool:
    """Tell whether there is anything to prune, before thousands of samples are drawn for it."""
    model = load_model(parent.model_path)
    sample = repeat_to(next(iter(trials.scorer.data)).arrays, fixed_batch(model) or 1)
    return bool(find_layers(model.graph, *run_probes(model, [sample])))


def _place(trial: Trial) -> int:
    """Return the index at which distillation could help the trial's passes, or else 0."""
    passes: Sequence[Pass] = trial.passes
    if any(item.training_samples or item.comes_last for item in passes):
        return 0
    index = trial.quantizer[0]
    if any(item.merges_tokens for item in passes):
        return index
    convolutions = (
        x for x in load_model(trial.artifacts[index].model_path).graph if is_op(x, "Conv")
    )
    is_integer = any(produced_by(x.inputs[0], "DequantizeLinear") for x in convolutions)
    return index + 1 if is_integer else 0


def _affordable(
    trials: Trials, trial: Trial, count: int, more_seconds: float = 0
) -> Distill | None:
    """Return the longest distillation of which this many fit, each with that much other work."""
    session = session_for(trial.artifacts[0].model_path)
    batches, started = [*islice(trials.scorer.data, _TIMED_SAMPLES)], time.monotonic()
    for batch in batches:
        session.run(batch.arrays)
    seconds = (time.monotonic() - started) / sum(len(batch.labels) for batch in batches)
    for wanted in range(count, 0, -1):
        most = (trials.seconds_left / wanted - more_seconds) / (_CALLS_A_SAMPLE * seconds)
        with suppress(StopIteration):
            return Distill(samples=next(size for size in _SAMPLES if size <= most))
    return None
