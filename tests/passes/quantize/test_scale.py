"""The work grows in proportion to the number of layers. It is counted, and never timed."""

import sys
from itertools import combinations

import numpy as np
import pytest

from pipeline.graph.files import from_proto
from pipeline.graph.probe import run_probes
from pipeline.passes.quantize import cost_model
from pipeline.passes.quantize.ranking import MOST_RUNS, attribute_error
from pipeline.passes.quantize.work import Workload
from pipeline.targets.costs import X86
from tests.graphs import graph, normal
from tests.quantizing import kernel, peak_bytes
from tests.quantizing import quantized as quantized

DENSE, NARROW = (80, 80, 3, 3), (80, 5, 3, 3)


def residual_stack(shapes, side):
    """Return a model with a residual convolution for each shape of a kernel, and a sample."""
    width, body, weights = shapes[0][0], "t0 = Identity(x)", {}
    for i, shape in enumerate(shapes):
        options = f"group={width // shape[1]}, pads={[shape[-1] // 2] * 4}"
        weights[name := "w" + "_".join(map(str, shape))] = kernel(*shape) / 200
        body += f"  c{i} = Conv<{options}>(t{i}, {name})  t{i + 1} = Add(t{i}, c{i})"
    ends = f"float[n, {width}, {side}, {side}]"
    text = f"g ({ends} x) => ({ends} y) {{ {body}  y = Identity(t{len(shapes)}) }}"
    return graph(text, 21, **weights), normal(1, width, side, side)


def priced(shapes, side):
    source, x = residual_stack(shapes, side)
    model = from_proto(source)
    layers = [node for node in model.graph if node.op_type == "Conv"]
    return model.graph, layers, run_probes(model, [{"x": x}])[0]


def calls(work):
    """Count the functions that are called."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("seed", range(4))
def test_the_stretch_that_goes_to_float_is_the_best_of_all(seed):
    shapes = [(DENSE, NARROW)[i] for i in np.random.default_rng(seed).integers(2, size=8)]
    network, layers, probe = priced(shapes, 32)
    workload = Workload(network, probe)

    def score(in_int8):
        works = workload.total(in_int8), workload.total([])
        times = np.array([[cost_model._nanoseconds(x, costs) for costs in X86] for x in works])
        return cost_model._score(times[0] / times[1])

    left = layers
    while True:
        ends = combinations(range(len(left) + 1), 2)
        best = min((left[:start] + left[end:] for start, end in ends), key=score, default=left)
        if score(left) - score(best) < cost_model._LEAST_GAIN:
            break
        left = best
    expected = [layer for layer in layers if layer not in left]
    assert cost_model.slower_in_int8(network, layers, probe, X86) == expected


def test_a_long_list_is_cut_at_exactly_the_right_places(monkeypatch):
    network, layers, probe = priced([DENSE] * 13 + [(80, 5, 7, 7)] * 17 + [DENSE] * 11, 32)
    exact = cost_model.slower_in_int8(network, layers, probe, X86)
    assert exact == layers[13:30]
    monkeypatch.setattr(cost_model, "_MOST_PLACES", 8)
    assert cost_model.slower_in_int8(network, layers, probe, X86) == exact


def test_the_cost_models_work_and_memory_grow_with_the_convolutions():
    def cost(count):
        stack = priced([(16, 16, 1, 1)] * count, 16)
        return np.array(
            [x(lambda: cost_model.slower_in_int8(*stack, X86)) for x in (calls, peak_bytes)]
        )

    assert (cost(600) < 4.5 * cost(150)).all()


@pytest.mark.slow
def test_the_whole_pass_does_work_in_proportion_to_the_convolutions(quantized):
    def cost(count):
        source, x = residual_stack([(16, 16, 1, 1)] * count, 4)
        return calls(lambda: quantized(source, [x], "static", min_snr_db=0))

    cost(2)
    assert cost(400) < 4.5 * cost(100)


@pytest.mark.parametrize("count", [0, 5, MOST_RUNS, MOST_RUNS + 1, 1242])
def test_measuring_layers_takes_a_bounded_number_of_runs(count):
    errors, runs = np.random.default_rng(0).uniform(1, 2, count), []
    worst = [count // 3, count - 1] if count else []
    errors[worst] = 500

    def measure(layers):
        runs.append(layers)
        return errors[list(layers)].sum()

    found = np.array([*attribute_error(range(count), measure).values()])
    assert len(runs) == min(count, MOST_RUNS)
    assert found.sum() == pytest.approx(errors.sum())
    assert (found[worst] == 500).all()
    assert count > MOST_RUNS or (found == errors).all()
