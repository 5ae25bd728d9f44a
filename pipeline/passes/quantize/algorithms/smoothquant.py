"""SmoothQuant, with its strength and the input's scheme chosen by the noise that they predict.

Rounding at a scale ``d`` adds noise of variance ``d² / 12``. Dividing input channel ``k`` by ``sₖ``
and multiplying row ``k`` of the weights by it leaves the output alone, but moves that noise between
the activations and the weights.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pipeline.core.quant_spec import QuantSpec
from pipeline.passes.quantize.activations import TINY, ActivationPlan, Smoothing
from pipeline.passes.quantize.algorithms.range_search import ENOUGH_ROWS, HEADROOM
from pipeline.passes.quantize.algorithms.rounding import minmax_scales, slabs
from pipeline.passes.quantize.calibration.statistics import Statistics
from pipeline.passes.quantize.config import Config
from pipeline.passes.quantize.layers.folding import Fold

_STRENGTHS = (0.3, 0.4, 0.5, 0.65, 0.8)
_LOW_ZERO_POINTS = (4, 8, 12, 16, 24, 32, 48, 64)
# A slower scheme must cut the layer's noise by this factor, and by this share of its signal.
_WORTHWHILE_FACTOR = 2.0
_WORTHWHILE_NOISE = 5e-4
# A variance under this share of the squared mean is float32's rounding.
_CONSTANT = 1e-10


class SmoothQuant:
    def __init__(
        self, matrix: np.ndarray, spec: QuantSpec, seen: Statistics, lower_bound: float | None
    ) -> None:
        """Prepare the search for a matrix of one group, whose weights are to get ``spec``."""
        self._matrix, self._spec, self._seen, self._lower_bound = matrix, spec, seen, lower_bound
        (weight,), centred = matrix, seen.rows - seen.mean
        self._row_energy = np.einsum("kn,kn->k", weight, weight, dtype=np.float64)
        signal = np.sum(
            [np.square(centred @ weight[:, s], dtype=np.float64).sum(1) for s in slabs(weight)], 0
        )
        typical, level = np.median(signal), np.square(seen.mean @ weight, dtype=np.float64).sum()
        if typical <= _CONSTANT * level:
            # A learnt query never varies, so its noise is measured against its size.
            typical = level
        # A few tokens with huge activations must not speak for all the others.
        self._row_weights = 1 / np.maximum(signal, max(typical, 1e-30))

    def plans(self, config: Config, fold: Fold | None, may_smooth: bool) -> list[ActivationPlan]:
        """Return the best plan of each scheme. The first is the fastest that none clearly beats."""
        static, per_token, seen = config.static, config.per_token, self._seen
        if static and seen.row_count < ENOUGH_ROWS:
            # Smoothing would stretch every channel to a range that it may well exceed.
            wide = ActivationPlan.static(static, seen.low.min(), seen.high.max(), HEADROOM)
            plain = self._search(static, None)
            plans = [replace(plain, scale=wide.scale, zero_point=wide.zero_point)]
            if not per_token:
                return plans
            plans.insert(0, self._search(per_token, fold))
        else:
            plans = [self._search(static, fold)]
            if per_token:
                slower = self._search(per_token, fold)
                # One Mul costs far less than a scale for each token. An activation function's
                # result is sparse, and has no range to rely on.
                is_dense = slower.lower_bound is None and self._lower_bound is None
                if may_smooth and not fold and is_dense and _is_noisy(plans[0]):
                    scaled = self._search(static, None, needs_mul=True)
                    if any(_is_worthwhile(plan, plans[0]) for plan in (scaled, slower)):
                        plans = [scaled]
                plans.insert(0 if _is_worthwhile(slower, plans[0]) else 1, slower)
        if may_smooth and fold is None and _is_noisy(plans[0]):
            slower = self._search(per_token or static, None, needs_mul=True)
            if _is_worthwhile(slower, plans[0]):
                return [slower, *(plan for plan in plans if plan.spec != slower.spec)]
        return plans

    def best(self, spec: QuantSpec | None, fold: Fold | None, may_smooth: bool) -> ActivationPlan:
        """Return the best plan of one scheme. Without ``may_smooth``, the input is only shifted."""
        plan = self._search(spec, fold, may_scale=may_smooth)
        if may_smooth and fold is None and _is_noisy(plan):
            slower = self._search(spec, None, needs_mul=True)
            return slower if _is_worthwhile(slower, plan) else plan
        return plan

    def unsmoothed(self, plan: ActivationPlan) -> ActivationPlan:
        """Return the plan without any smoothing, and with its noise filled in."""
        mean = self._seen.mean
        return next(self._rated(Smoothing(np.zeros_like(mean), np.ones_like(mean)), plan))

    def _search(
        self,
        spec: QuantSpec | None,
        fold: Fold | None,
        needs_mul: bool = False,
        may_scale: bool = True,
    ) -> ActivationPlan:
        seen = self._seen
        shift = np.zeros_like(seen.mean)
        if spec and fold and fold.can_shift:
            shift = seen.mean if spec.dynamic else (seen.low + seen.high) / 2
        scales = [np.ones_like(shift)]
        if may_scale and (fold or needs_mul):
            scales += [self._scale(shift, strength) for strength in _STRENGTHS]
        plans: list[ActivationPlan] = []
        for smoothing in (Smoothing(shift, scale, needs_mul) for scale in scales):
            plans += self._rated(smoothing, *self._ranges(spec, seen.smoothed(smoothing)))
        return min(plans, key=lambda plan: plan.noise or 0)

    def _rated(self, smoothing: Smoothing, *plans: ActivationPlan) -> Iterator[ActivationPlan]:
        smoothed = self._seen.smoothed(smoothing)
        weight_noise = self._weight_noise(smoothed, smoothing.scale)
        gains = self._row_energy * np.square(smoothing.scale, dtype=np.float64)
        for plan in plans:
            scales = plan.row_scales(smoothed.rows)
            noise = (scales**2 @ gains.reshape(scales.shape[1], -1).sum(axis=1) + weight_noise) / 12
            relative = float(np.mean(noise * self._row_weights))
            yield replace(plan, smoothing=smoothing, noise=relative)

    def _ranges(self, spec: QuantSpec | None, seen: Statistics) -> Iterator[ActivationPlan]:
        low, known = float(seen.low.min()), self._lower_bound
        if spec is None or not spec.dynamic:
            yield ActivationPlan.static(spec, low, seen.high.max()) if spec else ActivationPlan()
            return
        yield ActivationPlan.per_token(spec)
        if spec.block_size:
            return
        # An activation spelled out in elementary operators shows as many channels with one minimum.
        if known is not None or np.mean(seen.low < 0.99 * low) > 0.25 or low >= 0:
            bound = min(low, 0) * 1.01 if known is None or low < 0 else known
            for zero_point in _LOW_ZERO_POINTS if bound else (0,):
                yield ActivationPlan(spec, zero_point=zero_point, lower_bound=bound)

    def _scale(self, shift: np.ndarray, strength: float) -> np.ndarray:
        reach = np.maximum(self._seen.high - shift, shift - self._seen.low)
        # A channel that calibration found quiet may wake up on other data. That is the rule in
        # the sparse outputs of activation functions, so there only the outliers are evened out.
        floor = 0.1 * np.median(reach) if shift.any() else np.quantile(reach, 0.75)
        reach = np.maximum(reach, max(floor, 1e-4 * reach.max(), TINY))
        size = np.sqrt(self._row_energy)
        size = np.maximum(size, max(1e-4 * size.max(), TINY))
        scale = reach**strength / size ** (1 - strength)
        return (scale / np.median(scale)).astype(np.float32)

    def _weight_noise(self, smoothed: Statistics, scale: np.ndarray) -> np.ndarray:
        """Predict the noise that the weights' rounding adds to each sampled row.

        For each sampled row. Bias correction cancels the part that the mean would add.
        """
        (scales,) = minmax_scales(self._matrix, self._spec, row_scale=scale)
        spread = np.square(smoothed.rows - smoothed.mean, dtype=np.float64)
        energy = np.square(scales, dtype=np.float64).sum(axis=-1)
        return spread.reshape(len(spread), len(energy), -1).sum(axis=2) @ energy


def _is_noisy(plan: ActivationPlan) -> bool:
    return (plan.noise or 0) > _WORTHWHILE_NOISE


def _is_worthwhile(slower: ActivationPlan, faster: ActivationPlan) -> bool:
    less, more = slower.noise or 0, faster.noise or 0
    return more > _WORTHWHILE_FACTOR * less and more - less > _WORTHWHILE_NOISE
