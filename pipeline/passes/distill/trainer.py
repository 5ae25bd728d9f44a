"""The training loop. Each step draws from its own seed, so a run that resumes ends as any other.

What is checked and kept is a running mean of the weights, which lacks the noise of the last steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from math import ceil
from pathlib import Path

import numpy as np
import torch

from pipeline.core.cache import Cache
from pipeline.core.progress import say, step
from pipeline.passes.distill import Distill
from pipeline.passes.distill.objective import Objective
from pipeline.passes.training.samples import Samples
from pipeline.passes.training.weights import Weight
from pipeline_runtime.batching import Arrays, shape_key

STEP_SAMPLES = 16
_STAGE, _FILE = "checkpoints", "state.pt"
_MOST_CHECKS, _FEWEST_STEPS = 12, 8
_SORTED_STEPS = 8
_WARM_UP = 0.05
_MEANS_IN_A_CHECK = 2
# For a model whose error is as large as the variance. It goes with the error's root.
_FULL_RATE = 6e-3
_LEAST_SIZE = 0.02
# After this many checks without a new best, it goes back to the best and takes smaller steps.
_PATIENCE, _SLOWER, _MOST_RETREATS = 3, 4, 2


@dataclass
class Progress:
    least: float
    """The lowest held-out divergence so far."""
    checks: int = 0
    misses: int = 0
    retreats: int = 0


class Trainer:
    def __init__(
        self, weights: Sequence[Weight], objective: Objective, samples: Samples, options: Distill
    ) -> None:
        self._weights, self._objective = weights, objective
        self._samples, self._options = samples, options
        self._tensors = [weight.tensor for weight in weights]
        self._steps = ceil(options.samples / STEP_SAMPLES)
        checks = min(ceil(self._steps / _FEWEST_STEPS), _MOST_CHECKS)
        self._ends = [self._steps * done // checks for done in range(checks + 1)]
        rate = options.rate or _FULL_RATE * min(objective.first_error, 1) ** 0.5
        groups = [{"params": [x], "peak": rate * _usual_size(x)} for x in self._tensors]
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), eps=1e-12, fused=True)
        self._drawn = lru_cache(1)(self._draw)
        self._best, self._mean = _clones(self._tensors), _clones(self._tensors)

    def train(self, divergence: Callable[[], float], cache: Cache, key: str) -> int:
        """Leave the weights at their best, and return how many samples were shown."""
        checks = range(len(self._ends) - 1, 0, -1)
        if last := next((check for check in checks if cache.has(_STAGE, [key, check])), 0):
            progress = self._load(cache.entry(_STAGE, [key, last], lambda folder: None, quiet=True))
            say(f"Distilling: resumed after {self._shown(self._ends[last]):,} samples", "dim")
        else:
            progress = Progress(divergence())
        with step("Distilling", self._options.samples) as bar:
            while progress.checks < len(checks) and progress.retreats < _MOST_RETREATS:
                for number in range(*self._ends[progress.checks : progress.checks + 2]):
                    self._step(number, progress)
                    bar.update(bar.task_ids[0], completed=self._shown(number + 1))
                self._check(divergence, progress)
                cache.entry(_STAGE, [key, progress.checks], partial(self._save, progress))
                cache.discard(_STAGE, [key, progress.checks - 1])
        _copy(self._best, self._tensors)
        cache.discard(_STAGE, [key, progress.checks])
        return self._shown(self._ends[progress.checks])

    def _shown(self, steps: int) -> int:
        return min(steps * STEP_SAMPLES, self._options.samples)

    def _draw(self, group: int) -> list[list[Arrays]]:
        """Return the samples of a few steps. Those of a step are alike in length, to pad less."""
        samples, seed, count = self._samples, self._options.seed, len(self._samples.for_fitting)
        random, drawn = np.random.default_rng([seed, 0, group]), []
        for shown in range(*(self._shown(n * _SORTED_STEPS) for n in (group, group + 1))):
            epoch, place = divmod(shown, count)
            order = np.random.default_rng([seed, 1, epoch]).permutation(count)
            drawn.append(samples.varied(int(order[place]), random))
        drawn.sort(key=shape_key)
        starts = random.permutation(range(0, len(drawn), STEP_SAMPLES))
        return [drawn[start : start + STEP_SAMPLES] for start in starts]

    def _step(self, number: int, progress: Progress) -> None:
        share = min((number + 1) / (_WARM_UP * self._steps), 1 - number / self._steps)
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak"] * share / _SLOWER**progress.retreats
        self._optimizer.zero_grad()
        group, place = divmod(number, _SORTED_STEPS)
        for batch, size in self._samples.batches(self._drawn(group)[place]):
            (self._objective.loss(batch) * size / STEP_SAMPLES).backward()
        if torch.nn.utils.clip_grad_norm_(self._tensors, 1).isfinite():
            self._optimizer.step()
        for weight, mean in zip(self._weights, self._mean, strict=True):
            weight.confine()
            mean.lerp_(weight.tensor.detach(), min(_MEANS_IN_A_CHECK / self._ends[1], 1))

    def _check(self, measure: Callable[[], float], progress: Progress) -> None:
        latest = _clones(self._tensors)
        _copy(self._mean, self._tensors)
        divergence = measure()
        _copy(latest, self._tensors)
        progress.checks += 1
        shown = f"{self._shown(self._ends[progress.checks]):,} of {self._options.samples:,} samples"
        say(f"Distilling: {shown}, held-out {self._objective.measure} {divergence:.3g}", "dim")
        progress.misses += 1
        if divergence < progress.least:
            progress.least, progress.misses = divergence, 0
            _copy(self._mean, self._best)
        elif progress.misses == _PATIENCE:
            progress.misses, progress.retreats = 0, progress.retreats + 1
            _copy(2 * self._best, [*self._tensors, *self._mean])

    @property
    def _copies(self) -> list[torch.Tensor]:
        return [*self._tensors, *self._mean, *self._best]

    def _save(self, progress: Progress, folder: Path) -> None:
        state = asdict(progress), self._copies, self._optimizer.state_dict()
        with (folder / _FILE).open("wb") as file:
            torch.save(state, file)

    def _load(self, folder: Path) -> Progress:
        progress, copies, optimizer = torch.load(folder / _FILE, "cpu", weights_only=True)
        _copy(copies, self._copies)
        self._optimizer.load_state_dict(optimizer)
        return Progress(**progress)


def _usual_size(weight: torch.Tensor) -> float:
    """Return the root mean square. A vector may start at zero, and must still move."""
    size = float(weight.detach().square().mean().sqrt())
    return max(size, _LEAST_SIZE) if weight.ndim == 1 else size


def _clones(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


def _copy(sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.detach().copy_(source.detach())
