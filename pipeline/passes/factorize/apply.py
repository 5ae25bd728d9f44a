"""Finding the layers that are faster as two thin ones, and writing those.

Only layers that read a normalization are tried, since what an unseen input can be is known there.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.data.batches import Data
from pipeline.graph.edit import Builder, constant, operand, produced_by
from pipeline.graph.files import load_model, save_model, tidy
from pipeline.graph.linear import Linear, build_linear, find_linears
from pipeline.graph.operators import NORMS
from pipeline.passes.factorize import FactorizeResult
from pipeline.passes.factorize.low_rank import factors
from pipeline.passes.quantize.calibration import Runs
from pipeline.passes.quantize.calibration.covariance import Moments, observe_covariances
from pipeline.passes.quantize.cost_model import row_nanoseconds
from pipeline.passes.quantize.layers.linear import LinearLayer
from pipeline.targets.costs import AVX2, LANES

# Low ranks are found in a model's first layers, so later ones are tried only while those last.
_AT_ONCE = 4
_ROWS_PER_INPUT = 2
# As a share of the layer's time. A smaller gain is not worth a second rounding.
_MOST_TIME = 0.8


def factorize(source: Path, data: Data, error: float, target: Path) -> FactorizeResult:
    """Factorize the layers that gain by it. A layer's first half is named ``<layer>.down``."""
    model, ranks = load_model(source), dict[str, int]()
    left = [x for x in find_linears(model.graph) if _pays(x, LANES) and _is_candidate(x)]
    reason = "no wide linear layer reads a normalization"
    while left:
        tried, left = left[:_AT_ONCE], left[_AT_ONCE:]
        last = [linear.name for linear in tried[-2:]]
        for linear, moments in zip(tried, _observe(model, tried, data), strict=True):
            if moments.rows < _ROWS_PER_INPUT * len(linear.weight):
                reason = "the calibration data has too few rows to show a layer's rank"
                continue
            reason = "the first layers' ranks are too high for two thin layers to be faster"
            down, up = factors(linear.weight, moments, np.asarray(_gain(linear)), error)
            if _pays(linear, len(up)):
                ranks[linear.name] = len(up)
                _write(linear, down, up, moments.mean.reshape(-1))
        if not ranks.keys() >= {*last}:
            break
    tidy(model)
    save_model(model, target)
    return FactorizeResult(ranks=ranks) if ranks else FactorizeResult(declined=reason)


def _pays(linear: Linear, rank: int) -> bool:
    inputs, outputs = linear.weight.shape
    halves = row_nanoseconds(inputs, rank, AVX2) + row_nanoseconds(rank, outputs, AVX2)
    return bool(halves[1] < _MOST_TIME * row_nanoseconds(inputs, outputs, AVX2)[1])


def _gain(linear: Linear) -> np.ndarray | None:
    norm = produced_by(linear.input, *NORMS)
    return constant(norm.inputs[1]) if norm else None


def _is_candidate(linear: Linear) -> bool:
    gain = _gain(linear)
    if gain is None or gain.shape != linear.weight.shape[:1] or LinearLayer(linear).is_head:
        return False
    is_shared = any(len(x.uses()) > 1 for x in (operand(linear.node, 1), linear.weight_source))
    return not is_shared and bool(np.isfinite(linear.weight).all())


def _observe(model: ir.Model, linears: list[Linear], data: Data) -> list[Moments]:
    """Measure the moments of the layers' inputs, on a copy of the model that ends after them."""
    front = model.clone()
    copies = dict(zip(model.graph, front.graph, strict=True))
    layers = [LinearLayer(replace(linear, node=copies[linear.node])) for linear in linears]
    inputs = list(dict.fromkeys(layer.input for layer in layers))
    front.graph.outputs[:] = [layer.node.outputs[0] for layer in layers]
    tidy(front)
    rounds = observe_covariances(Runs(front, data, inputs), layers)
    return [observer.result() for seen in rounds for observer in seen.values()]


def _write(linear: Linear, down: np.ndarray, up: np.ndarray, mean: np.ndarray) -> None:
    """Replace a layer by its two factors. The input's mean goes into the bias at full rank."""
    builder, name = Builder(linear.node), linear.name
    linear.node.name = None
    thin = build_linear(builder, linear.input, down, -mean @ down, f"{name}.down")
    linear.replace(build_linear(builder, thin, up, linear.bias + mean @ linear.weight, name))
