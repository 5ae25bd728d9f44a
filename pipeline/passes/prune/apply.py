"""Pruning in rounds: measure the model as it now is, rank, cut a part, and refit.

The errors are estimated for each layer alone, and so hold only for a small cut. Two layers that can
stand in for each other would both go in a single one.
"""

from collections.abc import Sequence
from itertools import cycle, islice
from math import ceil, log

import numpy as np
import onnx_ir as ir
import torch

from pipeline.core.progress import track
from pipeline.graph.files import load_model, save_model, tidy
from pipeline.graph.probe import run_probes
from pipeline.passes.base import PassRun
from pipeline.passes.optimize.rewrite import Decline
from pipeline.passes.prune import Prune, PrunedLayer, PruneResult
from pipeline.passes.prune.budget import choose, nanoseconds
from pipeline.passes.prune.layers import Layer, cut_layers, find_layers
from pipeline.passes.prune.ranking import Moments, rank, refit
from pipeline.passes.training.network import Network, best_device
from pipeline.passes.training.samples import Samples, has_tokens, real_rows

_LEAST_SHARE_KEPT_IN_A_ROUND = 0.76
_ROWS_PER_CHANNEL = 16
_FEWEST_SAMPLES = 64


def prune(run: PassRun, options: Prune) -> PruneResult:
    model = load_model(run.source)
    try:
        if run.parent.precision != "fp32":
            raise Decline("the model is quantized already")
        samples = Samples(run.context.training, run.context.signature, options.augment)
        with best_device() as device:
            result = _Pruning(model, samples, options, device).run()
    except Decline as reason:
        model, result = load_model(run.source), PruneResult(declined=str(reason))
    save_model(model, run.output)
    return result


class _Pruning:
    def __init__(
        self, model: ir.Model, samples: Samples, options: Prune, device: torch.device
    ) -> None:
        self._model, self._samples, self._options, self._device = model, samples, options, device
        self._rounds = ceil(log(options.keep, _LEAST_SHARE_KEPT_IN_A_ROUND))
        self._numbers, self._drawn = cycle(samples.for_fitting), 0
        self._random = np.random.default_rng(0)
        self._rows: dict[str, list[float]] = {}

    def run(self) -> PruneResult:
        tidy(self._model)
        first = layers = self._find_layers()
        if not layers:
            raise Decline("it found no MLP or fused attention to prune")
        before, whole = {x.last.name: x.units for x in first}, 0.0
        for done in track(range(self._rounds), "Pruning", self._rounds):
            moments = self._measure(layers, is_first=not done)
            whole = whole or self._total(layers)
            self._cut(layers, moments, whole * self._options.keep ** ((done + 1) / self._rounds))
            if not (layers := [x for x in self._find_layers() if x.last.name in before]):
                break
        after = {x.last.name: x.units for x in layers}
        if after == before:
            raise Decline("its layers are as narrow as the kernels allow")
        described = [
            PrunedLayer(
                name=name,
                unit="heads" if layer.attention else "neurons",
                before=units,
                after=after.get(name, 0),
            )
            for layer, (name, units) in zip(first, before.items(), strict=True)
        ]
        seen = min(self._drawn, len(self._samples.for_fitting))
        return PruneResult(layers=described, time_kept=self._total(layers) / whole, samples=seen)

    def _find_layers(self) -> list[Layer]:
        (self._probe,) = run_probes(self._model, [self._samples.example])
        return find_layers(self._model.graph, self._probe)

    def _time(self, layer: Layer, width: int) -> float:
        return nanoseconds(layer, width, self._rows[layer.last.name], self._options.costs)

    def _total(self, layers: Sequence[Layer]) -> float:
        return sum(self._time(layer, layer.width) for layer in layers)

    def _measure(self, layers: Sequence[Layer], is_first: bool) -> list[Moments]:
        """Run samples until every channel has a few rows, or this round's share is used up."""
        network, samples = Network(self._model, self._device), self._samples
        ends, outputs = [x.last.output for x in layers], self._model.graph.outputs
        linears = [[*layer.projections, layer.last] for layer in layers]
        if is_first:
            network.check(samples.example, ends)
            network.check_outputs(samples.example)
            samples.size_batches_for(network)
        moments = [Moments(layer, self._device) for layer in layers]
        rows, seen = {x.input: 0 for own in linears for x in own}, 0
        most = min(ceil(self._options.samples / self._rounds), len(samples.for_fitting))
        enough = _ROWS_PER_CHANNEL * max(layer.width for layer in layers)
        drawn = (samples.varied(number, self._random) for number in islice(self._numbers, most))
        for batch, size in samples.batches(drawn):
            values = network.run(batch, [*outputs, *rows], ends)
            scores = [real_rows(values[x], batch, has_tokens(x.shape)) for x in outputs]
            if not (scores := [x for x in scores if x.requires_grad]):
                raise Decline("no output has a gradient")
            gradients = torch.autograd.grad(
                sum(map(self._random_sum, scores)),
                [values[x] for x in ends],
                materialize_grads=True,
            )
            for layer, own, gradient in zip(layers, moments, gradients, strict=True):
                own.add(values[layer.last.input], gradient)
            for value in rows:
                rows[value] += len(real_rows(values[value], batch, values[value].ndim > 2))
            seen += samples.signature.fixed_batch or size
            if seen >= _FEWEST_SAMPLES and max(own.rows for own in moments) >= enough:
                break
        self._drawn += min(seen, most)
        for layer, own_linears in zip(layers, linears, strict=True):
            self._rows.setdefault(layer.last.name, [rows[x.input] / seen for x in own_linears])
        return moments

    def _random_sum(self, output: torch.Tensor) -> torch.Tensor:
        """Add an output up with random signs. The square of its change estimates the error."""
        signs = output.new_tensor(self._random.integers(2, size=output.shape) * 2 - 1)
        return (signs * output).sum() / output.detach().norm().clamp(min=1e-12) * len(output) ** 0.5

    def _cut(self, layers: Sequence[Layer], moments: Sequence[Moments], allowed: float) -> None:
        rankings = [*map(rank, layers, moments)]
        times = [
            [self._time(x, n) for n in r.widths] for x, r in zip(layers, rankings, strict=True)
        ]
        picks = choose(times, [ranking.errors for ranking in rankings], allowed)
        cuts = {
            layer: refit(layer, own, ranking.order[: layer.width - ranking.widths[pick]])
            for layer, own, ranking, pick in zip(layers, moments, rankings, picks, strict=True)
            if pick
        }
        cut_layers(cuts, self._probe)
        tidy(self._model)
