"""Taking layers out of int8 until the model passes the check, in a bounded number of runs."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from pipeline.core.cache import Cache
from pipeline.core.memory import release_memory
from pipeline.core.progress import step
from pipeline.data.batches import Data
from pipeline.graph.noise import is_random
from pipeline.passes.quantize import Quantize, QuantizedLayer
from pipeline.passes.quantize.guard.check import NoiseCheck
from pipeline.passes.quantize.guard.offsets import Offsets
from pipeline.passes.quantize.layers.weight import Weight, find_weights
from pipeline.passes.quantize.leftovers import store
from pipeline.passes.quantize.plan import Plan
from pipeline.passes.quantize.ranking import Suspects
from pipeline.passes.quantize.sensitivity import SensitivityModel, Variant
from pipeline.targets import TARGETS

# A prediction is not exact, and the weights that are stored afterwards add noise of their own.
_AIM = 0.7
# A model with more than this share of the allowed noise is within 7 dB of the floor.
_NEAR = 0.2


@dataclass(frozen=True)
class _Effort:
    margin_db: float
    """The margin for unseen inputs.

    A small model's noise varies more, and float costs it little.
    """
    samples: int
    share: float
    """The share of the samples that each trial runs on."""
    trials: int
    storage_trials: int
    """How many sets of stored weights may be tried. Each opens a session."""
    rounds: int
    """How often the model may be built anew. After that, every layer computes in float."""
    clear_pass: float = 1
    """Above this share of the allowed noise, a model is built again without the check's samples."""


_IF_SMALL = _Effort(
    margin_db=5, samples=32, share=1 / 2, trials=200, storage_trials=60, rounds=5, clear_pass=0.5
)
_IF_LARGE = _Effort(margin_db=1, samples=8, share=1 / 4, trials=48, storage_trials=10, rounds=3)


class Guard:
    def __init__(self, check: NoiseCheck, data: Data, cache: Cache, effort: _Effort) -> None:
        self._check, self._cache, self._effort = check, cache, effort
        rest = replace(data, store=data.store.part(slice(len(check.data.store), None)))
        self.data = rest if len(rest.store) >= len(check.data.store) else data
        """The data to calibrate on once the check has failed. Rounding is fitted to its samples, so
        a search that saw only those would stop too early."""
        self._holds_out = self.data is not data
        self._suspects: Suspects[Variant] | None = None
        self._offsets: Offsets | None = None
        self._builds, self._rounds, self._last_noise = 0, 0, 0.0
        self.weak: list[str] = []

    @classmethod
    def of(
        cls, plan: Plan, options: Quantize, data: Data | None, cache: Cache, is_small: bool
    ) -> "Guard | None":
        """Make a guard before the plan is carried out, or return ``None`` if none applies."""
        if not (data and options.snr_floor):
            return None
        effort = _IF_SMALL if is_small else _IF_LARGE
        floor, target = options.snr_floor + effort.margin_db, TARGETS[options.target]
        check = NoiseCheck(plan.model, data, effort.samples, floor, target.optimization != "off")
        release_memory()
        guard = cls(check, data, cache, effort)
        # A draw inside a branch or a loop may differ between two runs of the same model.
        return None if is_random(plan.model) and guard._noise(plan.model).max() > _AIM else guard

    def needs_rebuild(
        self,
        model: ir.Model,
        layers: Sequence[QuantizedLayer],
        draft: Callable[[Collection[str]], Plan],
    ) -> bool:
        """Check a model, and tell whether to build it again.

        That is so if ``weak`` has grown, or if a narrow pass needs unseen samples.
        """
        at_first, noise = self._correct(model, draft) if layers else (0, 0)
        self._last_noise = noise
        is_narrow = not self._builds and self._holds_out and noise > self._effort.clear_pass
        self._builds += 1
        if noise <= 1:
            return is_narrow
        self._rounds += 1
        with step("Finding the layers that do not survive int8"):
            found: list[str] = []
            if self._rounds <= self._effort.rounds:
                self._suspects = suspects = self._suspects or self._measured(draft(()), layers)
                # Where the prediction fell short, the rest is taken to be as much too low.
                bias = 1 if self._rounds == 1 else min(suspects.noise / at_first, 1)
                # The prediction includes the offsets.
                bias *= at_first / noise
                found = [name for name, _ in suspects.take_until(bias * _AIM**self._rounds)]
        self.weak += found or [layer.name for layer in layers]
        return True

    @property
    def has_withheld_much(self) -> bool:
        """Tell whether the model that passed was built without a large share of the samples."""
        return self._effort is _IF_SMALL and self._holds_out and self._builds > 1

    def accepts(self, model: ir.Model, draft: Callable[[Collection[str]], Plan]) -> bool:
        """Return whether the model passes, once its offsets are removed if it needs that."""
        return self._correct(model, draft)[1] <= 1

    @property
    def is_near_the_floor(self) -> bool:
        """Tell whether a large model passed narrowly. A small one has a wide margin already."""
        return self._effort is _IF_LARGE and self._last_noise > _NEAR

    def prefers(self, model: ir.Model) -> bool:
        """Tell whether this model has less noise than the one that passed."""
        with step("Checking on calibration samples"):
            return bool(self._noise(model).max() < self._last_noise)

    def survivors(self, plan: Plan, weights: Sequence[Weight]) -> list[Weight]:
        """Return the float weights that can be stored as int8 without failing the check."""
        if not weights:
            return []
        self._suspects = None

        @functools.cache
        def noise_with(some: tuple[Weight, ...]) -> np.ndarray:
            copy, names = plan.model.clone(), {weight.value.name for weight in some}
            store(copy, [x for x in find_weights(copy.graph) if x.value.name in names], plan.config)
            return self._noise(copy)

        with step("Checking the weights that are only stored as int8"):
            if noise_with(tuple(weights)).max() <= 1:
                return list(weights)
            before = noise_with(())
            room = np.maximum(1 - before, 1e-9)
            suspects = Suspects(
                sorted(weights, key=lambda weight: _bytes([weight])),
                lambda x: (noise_with(tuple(x)) - before) / room,
                self._effort.storage_trials,
                lambda x: _bytes(x) / _bytes(weights),
            )
            kept = list(weights)
            while kept:
                taken = set(suspects.take_until(_AIM * min(suspects.noise, 1)))
                kept = [weight for weight in kept if weight not in taken]
                if noise_with(tuple(kept)).max() <= 1:
                    break
        return kept

    def _correct(
        self, model: ir.Model, draft: Callable[[Collection[str]], Plan]
    ) -> tuple[float, float]:
        """Remove the offsets of a model that is too noisy. Return its noise before and after."""
        with step("Checking on calibration samples"):
            before = after = self._noise(model).max()
            if before > 1:
                self._offsets = self._offsets or Offsets(draft(()).model, self.data)
                after = self._noise(model).max() if self._offsets.remove(model) else before
        return before, after

    def _noise(self, model: ir.Model) -> np.ndarray:
        noise = self._check.multiples(self._check.open(model))
        release_memory()
        return noise

    def _measured(self, plan: Plan, layers: Sequence[QuantizedLayer]) -> Suspects[Variant]:
        written = [(layer.name, layer.activations) for layer in layers]
        model = SensitivityModel(plan, self.data, self._cache, written, self._check.open)

        def measure(variants: Sequence[Variant]) -> np.ndarray:
            return self._check.multiples(model.with_rounded(variants), self._effort.share)

        return Suspects(model.variants, measure, self._effort.trials)


def _bytes(weights: Sequence[Weight]) -> int:
    return sum(weight.tensor.nbytes for weight in weights)
